#include "cli/startup.hpp"

#include <ATen/Parallel.h>
#include <fmt/format.h>

#include "actorpp/error.hpp"
#include "cli/console.hpp"
#include "cli/gpus.hpp"
#include "cli/recorded_run.hpp"
#include "cli/resume.hpp"
#include "data/hub.hpp"
#include "plan/devices.hpp"
#include "plan/resolve.hpp"

namespace actorpp::cli {
namespace {

namespace fs = std::filesystem;

std::optional<bool> agree_on_head(const Session& session, const fs::path& folder) {
  const std::string answer = session.from_first([&]() -> std::string {
    const std::optional<bool> separate = has_separate_head(folder);
    return separate ? fmt::to_string(*separate) : "";
  });
  return answer.empty() ? std::nullopt : std::optional(answer == "true");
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

Startup start_up(const Session& session, Topology topology) {
  const int ranks = session.transport().ranks();
  const bool pretrained = !topology.model.random_init;
  // Before a download that may take an hour.
  session.together([&] { resolve_devices(topology, resolve_replicas(topology, ranks)); });
  const std::vector<GpuSeat> gpus = find_gpus(session, topology);

  Startup startup;
  startup.model_folder = session.from_first([&] {
    return fetch_model(topology, pretrained ? Fetch::Everything : Fetch::Config, say).string();
  });
  const std::optional<bool> separate_head =
      pretrained ? agree_on_head(session, startup.model_folder) : std::nullopt;
  session.together([&] {
    startup.model = std::make_unique<const ModelSpec>(
        describe_model(topology, startup.model_folder, separate_head));
    Layout layout = resolve_layout(topology, *startup.model, ranks);
    if (!gpus.empty()) layout.devices = place_on_gpus(topology, layout, gpus);
    startup.setup.placement = std::make_shared<const Placement>(*startup.model, std::move(layout));
  });

  startup.share = share_host(session.transport());
  if (!gpus.empty())
    startup.share.memory_bytes = open_gpus(session, topology, *startup.setup.placement);
  topology.train.threads = topology.train.threads.value_or(
      std::max(1, static_cast<int>(startup.share.cores / startup.layout().workers_per_rank())));
  at::set_num_threads(*topology.train.threads);
  startup.topology() = std::move(topology);
  return startup;
}

std::shared_ptr<const Batches> open_data(const Session& session, Startup& startup, DataUse use) {
  const std::string prepared = session.from_first([&] {
    return prepare_data(startup.topology(), use, *startup.model, startup.model_folder, say);
  });
  const Layout& layout = startup.layout();
  const int first_stage = layout.schedule.stage_of_piece.front();
  const int rank = session.transport().rank();
  const bool feeds = rank >= layout.rank_of(layout.worker(first_stage, 0)) &&
                     rank <= layout.rank_of(layout.worker(first_stage, layout.lanes() - 1));
  std::shared_ptr<const Batches> data;
  session.together([&] {
    if (feeds || session.first()) {
      data = std::make_shared<const Batches>(startup.topology(), use, *startup.model, prepared);
    }
  });
  return data;
}

void use_source_weights(const Session& session, Startup& startup) {
  if (startup.topology().model.random_init) return;
  startup.setup.assignment.sources.push_back(
      open_model_folder(startup.model_folder, *startup.model, session.first() ? say : Notify()));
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

void use_latest_weights(const Session& session, Startup& startup) {
  const Topology& topology = startup.topology();
  const fs::path checkpoint = session.from_first(
      [&] { return newest_checkpoint(topology.output.dir, say).value_or("").string(); });
  std::string used;
  session.together([&] {
    if (!checkpoint.empty()) {
      startup.setup.supervision.job.start.step = use_checkpoint(startup, checkpoint).step;
      used = "the checkpoint " + checkpoint.string();
    } else if (!fs::exists(topology.output.dir / "model")) {
      use_source_weights(session, startup);
      used = topology.model.random_init
                 ? "random weights, as nothing has been trained in " + topology.output.dir.string()
                 : "model.source, " + topology.model.source;
    } else {
      used = use_exported_model(session, startup);
    }
  });
  if (session.first()) say("using " + used);
  startup.setup.assignment.training = false;
}

}  // namespace actorpp::cli
