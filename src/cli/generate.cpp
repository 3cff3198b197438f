#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "actorpp/error.hpp"
#include "cli/commands.hpp"
#include "cli/console.hpp"
#include "cli/startup.hpp"
#include "data/hub.hpp"

namespace actorpp::cli {
namespace {

/// A nucleus means nothing to greedy choice, so --top-p alone asks for sampling.
Sampling sampling_of(const GenerateOptions& options) {
  const Sampling sampling{options.temperature.value_or(options.top_p ? 1 : 0),
                          options.top_p.value_or(1), options.seed};
  // The command line's ranges let NaN through.
  if (std::isnan(sampling.temperature)) throw InputError("--temperature: give a number, not nan");
  if (std::isnan(sampling.top_p)) throw InputError("--top-p: give a number, not nan");
  return sampling;
}

void check_prompt(const std::vector<int64_t>& prompt, int64_t new_tokens, const ModelSpec& model) {
  if (prompt.empty()) throw InputError("--prompt: has no tokens; give some text to go on from");
  if (const int64_t highest = std::ranges::max(prompt); highest >= model.vocab_size) {
    throw InputError(fmt::format(
        "--prompt: has token {}, but the model's vocabulary has {}; check data.tokenizer", highest,
        model.vocab_size));
  }
  if (model.max_positions && new_tokens - 1 > *model.max_positions - std::ssize(prompt)) {
    throw InputError(fmt::format(
        "--max-new-tokens: {} after a prompt of {} tokens is more than the model's {} positions; "
        "shorten one",
        new_tokens, prompt.size(), *model.max_positions));
  }
}

}  // namespace

int generate_command(const GenerateOptions& options) {
  return in_session(options.topology, [&](const Session& session, Topology topology) {
    Sampling sampling;
    session.together([&] { sampling = sampling_of(options); });
    Startup startup = start_up(session, std::move(topology));
    startup.setup.assignment.sampling = sampling;
    protocol::Job& job = startup.setup.supervision.job;
    job.kind = protocol::Job::Kind::Generate;
    job.max_new_tokens = options.max_new_tokens;
    job.stop_tokens = startup.model->eos_tokens;

    std::filesystem::path tokenizer;
    session.together([&] {
      if (!session.first()) return;
      const Topology& resolved = startup.topology();
      tokenizer = fetch_tokenizer(resolved, startup.model_folder, say);
      if (tokenizer.empty() && resolved.data.tokenizer == "auto" &&
          !resolved.model.source.empty()) {
        resolved.refuse("data.tokenizer",
                        "model.source has no tokenizer; name one, or use \"bytes\"");
      }
      job.prompt = encode_prompt(tokenizer, options.prompt);
      check_prompt(job.prompt, job.max_new_tokens, *startup.model);
    });
    use_latest_weights(session, startup);

    std::vector<int64_t> tokens;
    startup.setup.supervision.on_token = [&](int64_t token) { tokens.push_back(token); };
    session.check(run_job(startup.setup, session.transport()));

    session.together([&] {
      if (!session.first()) return;
      std::string text = decode_tokens(tokenizer, tokens);
      if (options.topology.json) {
        text = nlohmann::json{{"text", text}, {"token_ids", tokens}}.dump(
            -1, ' ', false, nlohmann::json::error_handler_t::replace);
      }
      std::cout << text << '\n';
    });
    return 0;
  });
}

}  // namespace actorpp::cli
