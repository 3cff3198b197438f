#include "protocol/wire.hpp"

#include <tuple>

#include "base/bytes.hpp"

// Structured bindings stop compiling when a struct gains a member that is not listed here.
// NOLINTBEGIN(bugprone-macro-parentheses): Type is a type
#define ACTORPP_FIELDS(Type, ...)   \
  static auto fields(Type& whole) { \
    auto& [__VA_ARGS__] = whole;    \
    return std::tie(__VA_ARGS__);   \
  }
// NOLINTEND(bugprone-macro-parentheses)

namespace actorpp {

ACTORPP_FIELDS(OperatorSeconds, name, calls, seconds, flops, bytes)
ACTORPP_FIELDS(WorkerProfile, compute, transfer, update, memory, layers, spans, held, operators)
ACTORPP_FIELDS(StartEvent, ranks, pids, stages, replicas, layers, tensor, sequence, expert)
ACTORPP_FIELDS(ExpertLoad, layer, tokens)
ACTORPP_FIELDS(Metric, name, value)
ACTORPP_FIELDS(EvalEvent, step, loss, perplexity, accuracy, tokens, metrics)
ACTORPP_FIELDS(StepEvent, step, loss, norm, lr, tokens, input_tokens, seconds, skipped, workers,
               scale, expert_load, balance_loss, metrics)
ACTORPP_FIELDS(Prediction, step, index, loss, labels, predictions)
ACTORPP_FIELDS(RebalanceEvent, step, from, to, seconds)
ACTORPP_FIELDS(EndEvent, step, interrupted, memory, held, stopped_early)

namespace protocol {

ACTORPP_FIELDS(Decode, tokens, generated, sampling, restarts)
ACTORPP_FIELDS(Move, blocks, recompute)
ACTORPP_FIELDS(Tally, loss, scored, correct, input_tokens, next_token, balance_loss, terms, metrics)
ACTORPP_FIELDS(Done, worker, tally, profile, squares, notice, predictions, expert_load, receipt)
ACTORPP_FIELDS(SnapshotBytes, request, record)
ACTORPP_FIELDS(Heartbeat, workers)
ACTORPP_FIELDS(Saved, worker, receipt)
ACTORPP_FIELDS(Failure, bad_input, text)
ACTORPP_FIELDS(Request, kind, handed, lr, name, prompt, sampling)
ACTORPP_FIELDS(Call, rank, request, listens, note, wants_predictions, wants_tokens)
ACTORPP_FIELDS(Leave, text, by_exception)
ACTORPP_FIELDS(News, event)
ACTORPP_FIELDS(Predictions, samples)
ACTORPP_FIELDS(Reply, step, result, tokens, note)
ACTORPP_FIELDS(Read, name, gradient, scale)
ACTORPP_FIELDS(Stop, reason, text, frees_snapshots)
static auto fields(Envelope& envelope) {
  return std::tie(envelope.to, envelope.message, envelope.sent_at);
}

void write_envelope(std::string& out, const Envelope& envelope) { write_bytes(out, envelope); }

Envelope read_envelope(std::string_view& in) { return read_bytes<Envelope>(in); }

}  // namespace protocol
}  // namespace actorpp
