// The start-up steps that only training needs.
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "device/failure.hpp"
#include "optim/optimizer.hpp"
#include "plan/explain/outlook.hpp"
#include "plan/rebalance/rebalancer.hpp"
#include "plan/resolve/given_split.hpp"
#include "plan/resolve/resolve.hpp"
#include "plan/resolve/split.hpp"
#include "runtime/recorded_run.hpp"
#include "runtime/resume.hpp"
#include "runtime/startup.hpp"
#include "runtime/weights.hpp"

namespace actorpp {
namespace {

/// Wraps the user's rebalancer, and checks its answers as `pipeline.layers` is checked.
RebalancePolicy users_policy(Rebalancer rebalancer, Topology topology, const ModelSpec& model) {
  topology.pipeline.ordinals.clear();
  return [rebalancer = std::move(rebalancer), topology = std::move(topology), &model](
             Layout layout, const StepEvent& step, int64_t) mutable -> std::optional<Layout> {
    std::vector<int> blocks;
    const std::string failure = failure_in([&] { blocks = rebalancer(layout.blocks, step); });
    if (!failure.empty()) throw RunError("in the rebalancer: " + failure);
    if (blocks == layout.blocks) return std::nullopt;
    topology.pipeline.layers = blocks;
    const auto objection =
        std::ranges::any_of(blocks, [](int count) { return count < 0; })
            ? Objection{.problem = "no piece can have fewer than 0 blocks"}
            : object_to_pieces(topology, model, layout.schedule.pieces(), layout.schedule.chunks);
    if (objection) {
      throw InputError(fmt::format("after step {} the rebalancer answered {}: {}", step.step,
                                   blocks, objection->problem));
    }
    set_blocks(layout, std::move(blocks), topology.pipeline.recompute);
    return layout;
  };
}

StartEvent start_event(const Session& session, const Layout& layout) {
  StartEvent event{
      layout.ranks,   {},           layout.stages(), layout.replicas, layout.blocks, layout.tensor,
      layout.context, layout.expert};
  event.pids = session.gather<int64_t>(getpid());
  return event;
}

/// On rank 0: gives the supervisor its rebalancer, and what checkpoints and exports record.
void brief_supervisor(const Session& session, Startup& startup, const Rebalancer& rebalancer) {
  Topology& topology = startup.topology();
  Supervision& supervision = startup.setup.supervision;
  if (*topology.supervisor.rebalance && rebalancer) {
    supervision.job.rebalance = users_policy(rebalancer, topology, *startup.model);
  } else if (*topology.supervisor.rebalance && startup.layout().stages() > 1) {
    const int64_t has = startup.share.memory_bytes;
    const int64_t rank_bytes = std::min(has, topology.parallel.memory_limit.value_or(has));
    supervision.job.rebalance = measured_rebalancer(topology, *startup.model, rank_bytes);
  }
  if (!startup.own) {
    const RunInputs& inputs = startup.inputs;
    if (topology.data.tokenizer == "auto" &&
        (topology.model.source.empty() || !inputs.tokenization.folder.empty())) {
      topology.data.tokenizer = topology.model.source.empty() ? "bytes" : topology.model.source;
    }
    supervision.export_sources = inputs.export_sources(topology, *startup.model);
  }
  supervision.on_warning = session.notify();
  const auto& data = startup.setup.assignment.train_data;
  supervision.checkpoint = {.topology_toml = topology.to_toml(),
                            .config_json = startup.model->config_json,
                            .data_fingerprint = data ? data->fingerprint() : "",
                            .inputs = supervision.export_sources.inputs};
  // A random base, or one that an older release's checkpoint holds, may be nowhere else.
  const StoredRun& stored = startup.stored;
  supervision.checkpoint.omits_base =
      startup.model->lora &&
      (stored.is_checkpoint ? stored.omits_base : !topology.model.random_init);
  const auto& eval_data = startup.setup.assignment.eval_data;
  if (eval_data) supervision.checkpoint.eval_fingerprint = eval_data->fingerprint();
}

/// What the optimizer keeps and the checkpoint lacks, or else nothing. The topology does not name
/// a user's optimizer, so only this shows that it has changed.
std::string missing_optimizer_state(const Startup& startup) {
  const Assignment& assignment = startup.setup.assignment;
  const auto optimizer = make_optimizer(assignment.topology.optimizer, assignment.optimizer);
  for (const BucketSpec& bucket : startup.model->buckets) {
    if (!bucket.trainable) continue;
    for (const std::string_view slot : optimizer->state(bucket)) {
      const auto is_saved = [&](auto& each) { return assignment.sources.front()->has(each, slot); };
      if (!std::ranges::all_of(bucket.parameters, is_saved)) return std::string(slot);
    }
  }
  return "";
}

/// All parameters share one count of updates, so all of them start again with it.
void restart_optimizer(Startup& startup, const std::string& missing, bool allow_changes,
                       const Notify& notify) {
  if (!allow_changes) {
    startup.topology().refuse(
        "output.dir",
        fmt::format("the run in {} had another optimizer, which kept no \"{}\"; use "
                    "that one, {}or name a new folder",
                    startup.topology().output.dir.string(), missing, allow_changes_hint));
  }
  startup.setup.supervision.job.start.updates = 0;
  notify(fmt::format(R"(the checkpoint lacks some "{}", so the optimizer's state starts afresh)",
                     missing));
}

}  // namespace

void resolve_run(const Session& session, Startup& startup, const Rebalancer& rebalancer) {
  Topology& topology = startup.topology();
  topology.train.steps = session.from_first([&] {
    const auto& data = startup.setup.assignment.train_data;
    return steps_of_run(topology, data ? std::optional(data->samples()) : std::nullopt);
  });
  require_evaluation(topology, startup.has_data(DataUse::Eval));
  topology.train.epochs.reset();
  std::optional<bool>& rebalance = topology.supervisor.rebalance;
  if (rebalancer) rebalance = rebalance.value_or(true);
  // With oversubscribed cores, timings include other workers' work, and rebalancing gains nothing.
  if (startup.share.cores < startup.layout().workers_per_rank()) {
    rebalance = rebalance.value_or(false);
  }
  session.together([&] {
    topology = with_layout(topology, startup.layout());
    if (session.first()) brief_supervisor(session, startup, rebalancer);
  });
  startup.setup.assignment.export_type =
      session.from_first([&] { return startup.setup.supervision.export_sources.type; });
  startup.setup.supervision.job.opening = start_event(session, startup.layout());
}

FoundRun find_start(const Session& session, Startup& startup, const RuntimeOptions& options) {
  const Topology& topology = startup.topology();
  Supervision& supervision = startup.setup.supervision;
  const bool resumes = startup.stored.is_checkpoint;
  CheckpointState stored;
  std::string missing_state;
  session.together([&] {
    if (!resumes) return use_source_weights(session, startup);
    stored = use_checkpoint(startup);
    missing_state = missing_optimizer_state(startup);
    auto& saved = startup.setup.assignment.sources.front();
    if (!missing_state.empty()) saved = without_optimizer_state(saved);
  });
  supervision.job.start.step = stored.step;
  if (!startup.own) {
    supervision.export_sources.frozen =
        starting_weights(*startup.model, startup.setup.assignment.sources, topology.train.seed);
  }

  const auto last_step = session.from_first([&]() -> std::optional<int64_t> {
    if (!startup.has_folder()) return {};
    if (!resumes) {
      if (options.overwrite && RecordedRun::is_started(topology.output.dir)) return {};
      return finished_without_checkpoint(topology, options.allow_changes);
    }
    startup.allowed_changes = changes_since(
        stored, topology, supervision.checkpoint.data_fingerprint, options.allow_changes);
    supervision.job.start = resume_point(topology, stored, supervision.checkpoint.eval_fingerprint,
                                         options.allow_changes);
    if (!missing_state.empty()) {
      restart_optimizer(startup, missing_state, options.allow_changes, session.notify());
    }
    return finished_step(topology, supervision.job.start);
  });
  if (!last_step) return {};
  supervision.job.start.step = *last_step;
  return {fmt::format("The run in {} is finished, at step {}{}; {}give --overwrite to start again.",
                      topology.output.dir.string(), *last_step,
                      startup.allowed_changes.empty() ? "" : ", so the changes train nothing",
                      !resumes                            ? ""
                      : *last_step < topology.train.steps ? "raise train.patience to go on, or "
                                                          : "raise train.steps to go on, or "),
          supervision.job.start.step == stored.step};
}

}  // namespace actorpp
