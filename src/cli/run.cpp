#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "actorpp/front_end.hpp"
#include "cli/commands.hpp"
#include "cli/predictions_file.hpp"
#include "cli/session.hpp"
#include "cli/signals.hpp"

namespace actorpp::cli {
namespace {

int run(const Topology& topology, const LaunchOptions& options) {
  Runtime runtime = open_runtime(
      topology, {.allow_changes = options.allow_changes, .overwrite = options.overwrite});
  catch_stop_signals();
  if (!runtime.train(stop_signalled()).interrupted) return 0;
  const bool resumable = topology.checkpoint.every > 0;
  if (runtime.rank() == 0) {
    say(resumable ? fmt::format("stopped by a signal; the same command{} resumes the run",
                                options.overwrite ? " without --overwrite" : "")
                  : "stopped by a signal, and checkpoint.every = 0 leaves nothing to resume from");
  }
  return resumable ? exit_interrupted : exit_failure;
}

std::string as_json(const Generation& generation) {
  return nlohmann::json{{"text", generation.text}, {"token_ids", generation.token_ids}}.dump(
      -1, ' ', false, nlohmann::json::error_handler_t::replace);
}

std::string describe(const EvalEvent& result) {
  if (!result.metrics.empty()) {
    std::string line = fmt::format("loss {:.4f}", result.loss);
    for (const auto& [name, value] : result.metrics)
      line += fmt::format(", {} {:.4g}", name, value);
    return line;
  }
  return fmt::format("loss {:.4f}, perplexity {:.3f}, accuracy {:.2f}% over {} tokens", result.loss,
                     result.perplexity, 100 * result.accuracy, result.tokens);
}

/// Prints on the first rank what `answer` gets from the model that `options` names.
int infer(const TopologyOptions& options, const std::function<void(Topology&)>& prepare,
          const std::function<std::string(Runtime&)>& answer) {
  const auto command = [&](const Topology& topology) {
    Runtime runtime = open_runtime(topology, {.inference = true});
    const std::string text = answer(runtime);
    if (runtime.rank() == 0) std::cout << text << '\n' << std::flush;
    return 0;
  };
  const auto load = [&] {
    return commands::inference_topology(options.file, options.overrides,
                                        launched_ranks().value_or(1));
  };
  return in_session(load, prepare, command);
}

}  // namespace

int run_command(const LaunchOptions& options) {
  const int status =
      in_session([&] { return Topology::load(options.topology.file, options.topology.overrides); },
                 [](Topology&) { catch_early_signals(); },
                 [&](const Topology& topology) { return run(topology, options); }, options.spare);
  if (stop_signalled()) keep_exit_status();
  return status;
}

int eval_command(const EvalOptions& options, bool json) {
  const auto prepare = [&](const Topology& topology) {
    if (topology.data.eval.empty() && topology.data.eval_fraction == 0)
      topology.refuse("data.eval", "is not set; name a file to score");
    if (options.predictions) PredictionsFile::check(*options.predictions);
  };
  return infer(options.topology, prepare, [&](Runtime& runtime) {
    if (options.predictions && runtime.rank() == 0) {
      runtime.on_prediction(std::bind_front(
          &PredictionsFile::add, std::make_shared<PredictionsFile>(*options.predictions)));
    }
    const EvalEvent result = runtime.evaluate();
    return json ? event_json(result) : describe(result);
  });
}

int generate_command(const GenerateOptions& options, bool json) {
  // Greedy decoding ignores top-p, so --top-p alone asks for sampling.
  const Sampling sampling{options.temperature.value_or(options.top_p ? 1 : 0),
                          options.top_p.value_or(1), options.seed, options.max_new_tokens};
  // Generating must not need the evaluation files.
  const auto prepare = [](Topology& topology) {
    topology.data.eval.clear();
    topology.data.eval_fraction = 0;
  };
  return infer(options.topology, prepare, [&](Runtime& runtime) {
    if (!json) runtime.on_text([](const std::string& more) { std::cout << more << std::flush; });
    const Generation generation = options.chat ? runtime.chat(options.prompt, sampling)
                                               : runtime.generate(options.prompt, sampling);
    return json ? as_json(generation) : "";
  });
}

}  // namespace actorpp::cli
