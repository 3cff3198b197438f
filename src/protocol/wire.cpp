#include "protocol/wire.hpp"

#include <tuple>

#include "protocol/bytes.hpp"

// Structured bindings stop compiling when a struct gains a member that is not listed here.
namespace actorpp {

static auto fields(WorkerProfile& profile) {
  auto& [compute, transfer, update, memory, held, layers, spans] = profile;
  return std::tie(compute, transfer, update, memory, held, layers, spans);
}

namespace protocol {

static auto fields(Decode& decode) {
  auto& [tokens, generated] = decode;
  return std::tie(tokens, generated);
}
static auto fields(Move& move) {
  auto& [blocks, recompute] = move;
  return std::tie(blocks, recompute);
}
static auto fields(Done& done) {
  auto& [worker, tally, profile] = done;
  return std::tie(worker, tally, profile);
}
static auto fields(GroupDone& done) {
  auto& [squares] = done;
  return std::tie(squares);
}
static auto fields(Saved& saved) {
  auto& [worker, receipt] = saved;
  return std::tie(worker, receipt);
}
static auto fields(Failure& failure) {
  auto& [bad_input, text] = failure;
  return std::tie(bad_input, text);
}
static auto fields(Stop& stop) {
  auto& [reason, text] = stop;
  return std::tie(reason, text);
}
static auto fields(Envelope& envelope) {
  return std::tie(envelope.to, envelope.message, envelope.sent_at);
}

void write_envelope(std::string& out, const Envelope& envelope) { write_bytes(out, envelope); }

Envelope read_envelope(std::string_view& in) { return read_bytes<Envelope>(in); }

}  // namespace protocol
}  // namespace actorpp
