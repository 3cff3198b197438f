// Generating text with a built-in model.
#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "base/bytes.hpp"
#include "data/hub.hpp"
#include "data/tokenization.hpp"
#include "runtime/state.hpp"

namespace actorpp {
namespace {

using Kind = protocol::Request::Kind;

void check_request(const Startup& startup, const Sampling& sampling) {
  if (startup.own) throw InputError("generate(): only a built-in model can generate");
  if (startup.model->transformers) {
    throw InputError(
        "generate: transformers' own layers keep no cache here; load the run's model/ in "
        "transformers, and call its generate");
  }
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

Tokenization find_tokenizer(const Startup& startup) {
  const Topology& topology = startup.topology();
  Tokenization tokenization = startup.inputs.tokenization;
  if (tokenization.folder.empty() && !tokenizes_as_bytes(topology)) {
    topology.refuse("data.tokenizer", "model.source has no tokenizer; name one, or use \"bytes\"");
  }
  // The checkpoint that the run resumed from may be deleted by now. Later ones have the same files.
  if (!tokenization.folder.empty() && !exists(tokenization.folder) && startup.has_folder()) {
    tokenization.folder =
        checkpoint_folder(topology.output.dir, last_published_step(topology.output.dir));
  }
  return tokenization;
}

std::string why_no_text(const Startup& startup, const Generation& generation, bool as_message) {
  const auto& stops = startup.inputs.stop_tokens();
  const bool ended = std::ranges::count(stops, generation.token_ids.front()) > 0;
  return fmt::format("the text is empty, as the model gave {}{}",
                     ended ? "an end token first" : "only special tokens or blanks",
                     !as_message && startup.inputs.has_chat_template()
                         ? "; a model that was trained on conversations needs --chat"
                         : "");
}

/// Gives the text of tokens as they come. It holds back what later tokens may change: a character
/// that is not whole, and blanks, which some tokenizers remove before punctuation.
class TextStream {
 public:
  std::string add(const TextCodec& codec, int64_t token) {
    constexpr std::string_view broken = "\xEF\xBF\xBD";
    tokens_.push_back(token);
    std::string text = codec.decode(tokens_);
    while (text.ends_with(broken) || text.ends_with(' '))
      text.resize(text.size() - (text.back() == ' ' ? 1 : broken.size()));
    return rest_of(text);
  }

  std::string rest_of(const std::string& text) {
    if (text.size() <= given_) return "";
    return text.substr(std::exchange(given_, text.size()));
  }

 private:
  std::vector<int64_t> tokens_;
  size_t given_ = 0;
};

template <class State>
std::vector<int64_t> generate_tokens(State& state, const std::vector<int64_t>& prompt,
                                     const Sampling& sampling,
                                     const std::function<void(const int64_t&)>& on_token = {}) {
  check_request(state.startup(), sampling);
  check_prompt(prompt, sampling.max_new_tokens, *state.startup().model);
  return state.generate({.kind = Kind::Generate, .prompt = prompt, .sampling = sampling}, on_token);
}

template <class State>
Generation generate_text(State& state, const std::string& prompt, bool as_message,
                         const Sampling& sampling) {
  state.admit(Kind::Generate);
  check_request(state.startup(), sampling);
  std::optional<TextCodec> codec;  // on the first rank
  const std::string encoded = state.from_first([&] {
    std::string bytes;
    write_bytes(bytes, codec.emplace(find_tokenizer(state.startup())).encode(prompt, as_message));
    return bytes;
  });
  std::string_view bytes = encoded;
  TextStream stream;
  std::function<void(const int64_t&)> on_token;
  if (codec && state.streams_text())
    on_token = [&](int64_t token) { state.tell_text(stream.add(*codec, token)); };
  Generation result{.token_ids = generate_tokens(state, read_bytes<std::vector<int64_t>>(bytes),
                                                 sampling, on_token)};
  result.text = state.from_first([&] {
    std::string text = codec->decode(result.token_ids);
    if (on_token) state.tell_text(stream.rest_of(text));
    return text;
  });
  if (result.text.find_first_not_of(" \t\r\n") == std::string::npos) {
    state.session().notify()(why_no_text(state.startup(), result, as_message));
  }
  return result;
}

}  // namespace

std::vector<int64_t> Runtime::generate(const std::vector<int64_t>& prompt,
                                       const Sampling& sampling) {
  return generate_tokens(*state_, prompt, sampling);
}

Generation Runtime::generate(const std::string& prompt, const Sampling& sampling) {
  return generate_text(*state_, prompt, /*as_message=*/false, sampling);
}

Generation Runtime::chat(const std::string& message, const Sampling& sampling) {
  return generate_text(*state_, message, /*as_message=*/true, sampling);
}

}  // namespace actorpp
