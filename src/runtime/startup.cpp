#include "runtime/startup.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "data/batches.hpp"
#include "data/hub.hpp"
#include "device/failure.hpp"
#include "dsl/settings.hpp"
#include "modules/bind.hpp"
#include "plan/resolve/axes.hpp"
#include "plan/resolve/devices.hpp"
#include "plan/resolve/resolve.hpp"
#include "runtime/gemm_choice.hpp"
#include "runtime/gpus.hpp"
#include "runtime/overwrite.hpp"
#include "runtime/recorded_run.hpp"
#include "runtime/shared_checksums.hpp"
#include "store/export_record.hpp"
#include "store/model_folder.hpp"

namespace actorpp {
namespace {

namespace fs = std::filesystem;

void find_stored_run(const Session& session, Topology& topology, Startup& startup,
                     const RuntimeOptions& options) {
  const fs::path& run_dir = topology.output.dir;
  if (run_dir.empty()) return;
  const fs::path folder = with_shared_checksums(session, [&](const CheckFiles& check) -> fs::path {
    if (options.inference && !startup.own) return newest_weights(run_dir, session.notify(), check);
    if (!options.inference) require_safe_folder(topology, options.overwrite);
    if (!options.inference && options.overwrite) return "";
    return resumable_checkpoint(run_dir, session.notify(), check);
  });
  const std::string summary = session.from_first(
      [&] { return !folder.empty() && is_checkpoint(folder) ? manifest_summary(folder) : ""; });
  session.together([&] {
    StoredRun& stored = startup.stored;
    if (!folder.empty()) {
      stored =
          summary.empty() ? StoredRun(folder) : StoredRun(folder, parse_manifest(summary, folder));
    } else if (session.first() && !options.inference && !options.overwrite) {
      // A run without a checkpoint also stays on the hub commit that it started with.
      stored.topology = RecordedRun(run_dir).topology;
      if (const auto record = read_export_record(run_dir / "model")) stored.inputs = record->inputs;
    }
    if (!stored.topology) return;
    follow_move(*stored.topology, topology);
    if (folder.empty()) return;
    recognize_deleted(*stored.topology, topology);
    require_same_model_keys(topology, *stored.topology, folder);
  });
}

/// Whether the topology asks for the model that the stored run started from.
bool has_stored_source(const Topology::Model& model, const StoredRun& stored) {
  return stored.topology && stored.topology->model.source == model.source &&
         (model.revision == stored.inputs.revision ||
          model.revision == stored.topology->model.revision);
}

/// The folder with the model's config and untrained weights. It sets model.revision to a commit.
fs::path fetch_source(Topology& topology, const Notify& notify) {
  const auto fetch = [&](Fetch what) {
    fs::path folder = fetch_model(topology, what, notify);
    if (is_hub_name(topology.model.source)) topology.model.revision = folder.filename();
    return folder;
  };
  if (topology.model.random_init) return fetch(Fetch::Config);
  // Checks the parallel axes against the config before downloading the weights.
  if (topology.parallel.tensor * topology.parallel.sequence * topology.parallel.expert > 1) {
    check_axes(topology, describe_model(topology, fetch(Fetch::Config)));
  }
  return fetch(Fetch::Everything);
}

void find_model(const Session& session, Topology& topology, Startup& startup) {
  const StoredRun& stored = startup.stored;
  const bool from_checkpoint = session.from_first([&] {
    const bool same_source = has_stored_source(topology.model, stored);
    if (same_source) topology.model.revision = stored.topology->model.revision;
    return same_source && stored.is_checkpoint;
  });
  startup.model_folder = session.from_first([&]() -> std::string {
    if (from_checkpoint) return "";
    const std::optional<fs::path> exported = stored.whole_model();
    return exported ? *exported : fetch_source(topology, session.notify());
  });
  startup.base_folder = session.from_first([&]() -> std::string {
    if (!stored.omits_base || !from_checkpoint) return startup.model_folder;
    return fetch_base(topology, stored, Fetch::Everything, session.notify());
  });
  topology.model.revision = session.from_first([&] { return topology.model.revision; });
  const std::optional<bool> separate_head =
      topology.model.random_init
          ? std::nullopt
          : session.from_first([&] { return has_separate_head(startup.model_folder); });
  session.together([&] {
    Topology described = topology;
    if (from_checkpoint) described.model.config_json = stored.config_json;
    startup.model = std::make_unique<const ModelSpec>(
        describe_model(described, startup.model_folder, separate_head));
    if (stored.is_checkpoint && !from_checkpoint) {
      require_same_config(*startup.model, stored.config_json, stored.folder);
    }
  });
}

/// Keeps an older release's tokenization rules if the newest would change the run's samples.
void choose_conversion(Startup& startup, const Notify& notify) {
  const Topology& topology = startup.topology();
  Tokenization& chosen = startup.inputs.tokenization;
  const auto gives_the_runs_samples = [&](int conversion) {
    Tokenization tried = chosen;
    tried.conversion = conversion;
    const auto only_progress = [&](const std::string& line) {
      if (line.starts_with("Tokenizing")) notify(line);
    };
    std::string fingerprint;
    failure_in([&] {
      const ModelSpec& model = *startup.model;
      fingerprint = Batches(topology, DataUse::Train, model,
                            prepare_samples(topology, DataUse::Train, model, tried, only_progress))
                        .fingerprint();
    });
    return fingerprint == startup.stored.data_fingerprint;
  };
  if (!gives_the_runs_samples(chosen.conversion) || gives_the_runs_samples(newest_conversion)) {
    chosen.conversion = newest_conversion;
    return;
  }
  notify(
      "warning: an older release started this run, and it goes on with the tokens that it started "
      "with; a new run would tokenize these records otherwise, as docs/data.md describes");
}

void bind_own_model(const Session& session, const Topology& topology, Startup& startup) {
  const auto& [model, data] = *startup.own;
  std::string digest;
  session.together([&] {
    BoundModel bound = bind_model(model, topology, data);
    startup.model = std::make_unique<const ModelSpec>(std::move(bound.spec));
    startup.setup.assignment.layer_factory = std::move(bound.layer_factory);
    startup.own_weights = std::move(bound.initial_weights);
    if (startup.stored.is_checkpoint) {
      require_same_config(*startup.model, startup.stored.config_json, startup.stored.folder);
    }
    digest = fmt::format("{} {} {}", bound.digest, data.train.size(), data.eval.size());
  });
  const std::string firsts = session.from_first([&] { return digest; });
  session.together([&] {
    if (digest == firsts) return;
    throw InputError(
        "the model's shapes or initial weights, or the data's size, differ from rank 0's; give "
        "every rank the same, and the same seed to whatever draws them beforehand");
  });
}

/// Whether the checkpoint was written under each key's own default, as all were before the planner
/// chose. Such a run keeps that layout, so that resuming it changes no bit.
bool resumes_unplanned(const Topology& topology, const Startup& startup, int ranks) {
  if (!startup.stored.is_checkpoint || !startup.stored.topology) return false;
  const Topology unplanned = with_layout(topology, resolve_layout(topology, *startup.model, ranks));
  return std::ranges::none_of(differing_keys(unplanned, *startup.stored.topology), is_layout_key);
}

void plan_default_layout(const Session& session, Topology& topology, const Startup& startup,
                         const RuntimeOptions& options) {
  const NodeShare share = least_share(session, startup.share);
  // The planner times training steps. A user's layers, optimizer or rebalancer may rely on the
  // microbatches, on whole parameters or on the stages.
  const bool may_plan = session.from_first([&] {
    return !options.inference && !startup.own && !options.optimizer && !options.rebalancer &&
           !states_layout(topology) && !resumes_unplanned(topology, startup, session.ranks());
  });
  session.together([&] {
    if (may_plan) topology = with_default_layout(topology, *startup.model, session.ranks(), share);
  });
}

}  // namespace

bool Startup::has_data(DataUse use) const {
  if (!own) return actorpp::has_data(topology().data, use);
  return (use == DataUse::Train ? own->data.train : own->data.eval).size() > 0;
}

Startup start_up(Session& session, Topology topology, std::optional<OwnModel> own,
                 const RuntimeOptions& options) {
  const int ranks = session.ranks();
  // Refuses bad devices first, since the download may take an hour.
  session.together([&] { resolve_devices(topology, resolve_replicas(topology, ranks)); });
  const std::optional<std::vector<RankGpus>> gpus = find_gpus(session, topology);

  Startup startup{.own = std::move(own)};
  const std::string asked_revision = topology.model.revision;
  find_stored_run(session, topology, startup, options);
  if (startup.own) {
    bind_own_model(session, topology, startup);
  } else {
    find_model(session, topology, startup);
  }
  startup.share = share_node(session);
  if (!gpus) {
    plan_default_layout(session, topology, startup, options);
    const auto gemms = session.from_first(
        [&] { return choose_gemms(topology.train.precision, session.notify()); });
    session.together([&] { use_gemms(gemms); });
  }
  Layout layout;
  session.together([&] { layout = resolve_layout(topology, *startup.model, ranks); });
  if (gpus) assign_gpus(session, topology, *gpus, layout);
  session.together([&] {
    startup.setup.placement = std::make_shared<const Placement>(*startup.model, std::move(layout));
  });

  session.together([&] {
    if (startup.own || !session.first()) return;
    const StoredRun& stored = startup.stored;
    const bool exported = stored.whole_model().has_value();
    startup.inputs = RunInputs(topology, *startup.model, exported ? "" : startup.model_folder,
                               stored, options.allow_changes, session.notify());
    const bool names_commit = stored.topology && asked_revision == stored.topology->model.revision;
    startup.inputs.asked_revision = names_commit ? stored.inputs.revision : asked_revision;
    // Old tokenization rules matter only for the run's own eval data, to reproduce its figures.
    if (options.inference && stored.topology && stored.topology->data.eval != topology.data.eval &&
        topology.data.eval_fraction == 0) {
      startup.inputs.tokenization.conversion = newest_conversion;
    }
  });

  Assignment& assignment = startup.setup.assignment;
  if (gpus) {
    const OpenGpus& open =
        startup.gpus.emplace(open_gpus(session, topology, *startup.setup.placement));
    assignment.backend = open.backend;
    assignment.cuda_graphs = open.cuda_graphs;
    assignment.gpu_bytes = startup.share.memory_bytes = open.memory_bytes;
  } else if (topology.parallel.collectives == Topology::Collectives::Native) {
    assignment.backend = Backend::Mpi;
    assignment.mpi_groups =
        split_mpi_groups(session.transport(), startup.layout(), session.notify());
  }
  topology.train.threads =
      worker_threads(topology, startup.layout().workers_per_rank(), startup.share.cores);
  startup.topology() = std::move(topology);
  return startup;
}

std::shared_ptr<const Samples> open_data(const Session& session, Startup& startup, DataUse use) {
  std::shared_ptr<const Samples> data;
  if (!startup.has_data(use)) return data;
  if (const auto& own = startup.own) {
    session.together([&] { data = bind_data(own->model, startup.topology(), own->data, use); });
    return data;
  }
  const std::string prepared = session.from_first([&] {
    RunInputs& inputs = startup.inputs;
    if (use == DataUse::Train && inputs.tokenization.conversion != newest_conversion) {
      choose_conversion(startup, session.notify());
    }
    std::string parts = prepare_samples(startup.topology(), use, *startup.model,
                                        inputs.tokenization, session.notify());
    if (use == DataUse::Train) inputs.add_stop_tokens(end_of_turn_tokens(parts));
    return parts;
  });
  const Layout& layout = startup.layout();
  const int first_stage = layout.schedule.stage_of_piece.front();
  const int rank = session.transport().rank();
  const bool feeds =
      rank >= layout.rank_of(layout.worker(first_stage, 0)) &&
      rank <= layout.rank_of(layout.worker(first_stage, layout.pipeline_groups() - 1));
  session.together([&] {
    if (feeds || session.first()) {
      const auto batches =
          std::make_shared<const Batches>(startup.topology(), use, *startup.model, prepared);
      if (use == DataUse::Train) startup.data_line = batches->describe();
      data = batches;
    }
  });
  return data;
}

}  // namespace actorpp
