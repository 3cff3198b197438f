// Generating text with a built-in model.
#include <fmt/format.h>

#include <algorithm>

#include "data/hub.hpp"
#include "protocol/bytes.hpp"
#include "runtime/state.hpp"

namespace actorpp {
namespace {

using Kind = protocol::Request::Kind;

void check_request(const Startup& startup, const Sampling& sampling) {
  if (startup.own) throw InputError("generate(): only a built-in model can generate");
  if (!(sampling.temperature >= 0)) throw InputError("temperature: give a number, 0 or more");
  if (!(sampling.top_p >= 0 && sampling.top_p <= 1)) throw InputError("top_p: give 0 to 1");
  if (sampling.max_new_tokens < 1) throw InputError("max_new_tokens: give 1 or more");
}

void check_prompt(const std::vector<int64_t>& prompt, int64_t new_tokens, const ModelSpec& model) {
  if (prompt.empty()) throw InputError("prompt: has no tokens; give some text to go on from");
  if (const auto [lowest, highest] = std::ranges::minmax(prompt);
      lowest < 0 || highest >= model.vocab_size) {
    throw InputError(
        fmt::format("prompt: has token {}, but the model's vocabulary has {}; check data.tokenizer",
                    lowest < 0 ? lowest : highest, model.vocab_size));
  }
  if (model.max_positions && new_tokens - 1 > *model.max_positions - std::ssize(prompt)) {
    throw InputError(fmt::format(
        "max_new_tokens: {} after a prompt of {} tokens is more than the model's {} positions; "
        "shorten one",
        new_tokens, prompt.size(), *model.max_positions));
  }
}

std::filesystem::path find_tokenizer(const Startup& startup, const Notify& notify) {
  const Topology& topology = startup.topology();
  std::filesystem::path tokenizer = fetch_tokenizer(topology, startup.model_folder, notify);
  if (tokenizer.empty() && topology.data.tokenizer == "auto" && !topology.model.source.empty()) {
    topology.refuse("data.tokenizer", "model.source has no tokenizer; name one, or use \"bytes\"");
  }
  return tokenizer;
}

}  // namespace

std::vector<int64_t> Runtime::generate(const std::vector<int64_t>& prompt,
                                       const Sampling& sampling) {
  check_request(state_->startup(), sampling);
  check_prompt(prompt, sampling.max_new_tokens, *state_->startup().model);
  return state_->call({.kind = Kind::Generate, .prompt = prompt, .sampling = sampling})
      .reply.tokens;
}

Generation Runtime::generate(const std::string& prompt, const Sampling& sampling) {
  state_->admit(Kind::Generate);
  check_request(state_->startup(), sampling);
  std::filesystem::path tokenizer;
  const std::string encoded = state_->from_first([&] {
    tokenizer = find_tokenizer(state_->startup(), state_->session().notify());
    std::string bytes;
    protocol::write_bytes(bytes, encode_prompt(tokenizer, prompt));
    return bytes;
  });
  std::string_view bytes = encoded;
  Generation result{.token_ids =
                        generate(protocol::read_bytes<std::vector<int64_t>>(bytes), sampling)};
  result.text = state_->from_first([&] { return decode_tokens(tokenizer, result.token_ids); });
  return result;
}

}  // namespace actorpp
