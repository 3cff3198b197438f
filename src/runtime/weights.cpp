#include "runtime/weights.hpp"

#include <fmt/format.h>

#include "runtime/recorded_run.hpp"
#include "runtime/resume.hpp"

namespace actorpp {
namespace {

namespace fs = std::filesystem;

std::string untrained_weights(const Startup& startup) {
  const Topology& topology = startup.topology();
  if (!topology.model.random_init) return "model.source, " + topology.model.source;
  return (startup.own ? "initial weights, as " : "random weights, as ") +
         (startup.has_folder() ? "nothing has been trained in " + topology.output.dir.string()
                               : "output.dir is not set");
}

/// Returns what to call the weights.
std::string use_exported_model(const Session& session, Startup& startup) {
  const Topology& topology = startup.topology();
  const fs::path exported = topology.output.dir / "model";
  const RecordedRun run(topology.output.dir);
  if (run.topology) require_same_model_keys(topology, *run.topology, topology.output.dir);
  startup.setup.supervision.job.start.step = run.exported_step().value_or(0);
  auto& sources = startup.setup.assignment.sources;
  if (!startup.model->lora) {
    sources.push_back(open_model_folder(exported, *startup.model));
    return "the model " + exported.string();
  }
  sources.push_back(open_adapter_folder(exported, *startup.model));
  use_source_weights(session, startup);
  return "the adapter " + exported.string();
}

}  // namespace

void use_source_weights(const Session& session, Startup& startup) {
  if (startup.own) return startup.setup.assignment.sources.push_back(startup.own_weights);
  if (startup.topology().model.random_init) return;
  startup.setup.assignment.sources.push_back(
      open_model_folder(startup.model_folder, *startup.model, session.notify()));
}

CheckpointState use_checkpoint(Startup& startup, const fs::path& folder) {
  OpenCheckpoint checkpoint = open_checkpoint(folder);
  require_same_model(startup.topology(), *startup.model, checkpoint.state, folder);
  for (const BucketSpec& bucket : startup.model->buckets) {
    for (const ParameterSpec& parameter : bucket.parameters) {
      if (checkpoint.tensors->has(parameter, weight_slot)) continue;
      throw InputError(fmt::format("{}: has no {}, so it is another model's; change output.dir",
                                   folder.string(), parameter.name));
    }
  }
  startup.setup.assignment.sources.push_back(std::move(checkpoint.tensors));
  return checkpoint.state;
}

fs::path find_checkpoint(const Session& session, const Startup& startup) {
  return session.from_first([&]() -> std::string {
    if (!startup.has_folder()) return "";
    return newest_checkpoint(startup.topology().output.dir, session.notify()).value_or("");
  });
}

std::string use_latest_weights(const Session& session, Startup& startup) {
  const Topology& topology = startup.topology();
  const fs::path checkpoint = find_checkpoint(session, startup);
  std::string used;
  session.together([&] {
    if (!checkpoint.empty()) {
      startup.setup.supervision.job.start.step = use_checkpoint(startup, checkpoint).step;
      used = "the checkpoint " + checkpoint.string();
    } else if (startup.own || !startup.has_folder() || !fs::exists(topology.output.dir / "model")) {
      use_source_weights(session, startup);
      used = untrained_weights(startup);
    } else {
      used = use_exported_model(session, startup);
    }
  });
  return used;
}

}  // namespace actorpp
