// The start-up steps that only training needs.
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "device/failure.hpp"
#include "optim/optimizer.hpp"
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

int64_t resolve_steps(const Topology& topology, const Samples* data) {
  if (!topology.train.epochs) return topology.train.steps;
  if (topology.data.random) {
    topology.refuse("train.epochs", "random data has no epochs; give train.steps");
  }
  if (data == nullptr) {
    topology.refuse("train.epochs", "there is no training data to count; give train.steps");
  }
  // Without the slack, 1.1 epochs of 100 samples would be a little more than 110.
  const double steps = *topology.train.epochs * static_cast<double>(data->samples()) /
                       static_cast<double>(topology.train.batch_size);
  return static_cast<int64_t>(std::ceil(steps * (1 - 1e-14)));
}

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
  for (const std::string& pid : session.transport().all_gather(std::to_string(getpid()))) {
    event.pids.push_back(std::stoll(pid));
  }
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
}

/// The topology does not name a user's optimizer, so only its state shows a change.
void check_optimizer_state(Startup& startup, bool allow_changes) {
  const Assignment& assignment = startup.setup.assignment;
  const auto trained = std::ranges::find(startup.model->buckets, true, &BucketSpec::trainable);
  if (trained == startup.model->buckets.end()) return;
  const auto optimizer = make_optimizer(assignment.topology.optimizer, assignment.optimizer);
  for (const std::string_view slot : optimizer->state()) {
    if (assignment.sources.front()->has(trained->parameters.front(), slot)) continue;
    startup.setup.supervision.job.start.updates = 0;
    if (allow_changes) return;
    startup.topology().refuse(
        "output.dir",
        fmt::format("the run in {} had another optimizer, which kept no \"{}\"; use "
                    "that one, {}or name a new folder",
                    startup.topology().output.dir.string(), slot, allow_changes_hint));
  }
}

}  // namespace

void resolve_run(const Session& session, Startup& startup, const Rebalancer& rebalancer) {
  Topology& topology = startup.topology();
  topology.train.steps = session.from_first(
      [&] { return resolve_steps(topology, startup.setup.assignment.train_data.get()); });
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
  startup.setup.assignment.exports_base =
      session.from_first([&] { return startup.setup.supervision.export_sources.inputs.own_base; });
  startup.setup.supervision.job.opening = start_event(session, startup.layout());
}

FoundRun find_start(const Session& session, Startup& startup, const RuntimeOptions& options) {
  const Topology& topology = startup.topology();
  Supervision& supervision = startup.setup.supervision;
  const bool resumes = startup.stored.is_checkpoint;
  CheckpointState stored;
  session.together([&] {
    if (!resumes) return use_source_weights(session, startup);
    stored = use_checkpoint(startup);
  });
  supervision.job.start.step = stored.step;

  const auto last_step = session.from_first([&]() -> std::optional<int64_t> {
    if (!startup.has_folder()) return {};
    if (!resumes) {
      if (options.overwrite && RecordedRun::is_started(topology.output.dir)) return {};
      return finished_without_checkpoint(topology, options.allow_changes);
    }
    startup.allowed_changes = changes_since(
        stored, topology, supervision.checkpoint.data_fingerprint, options.allow_changes);
    supervision.job.start = resume_point(topology, stored);
    check_optimizer_state(startup, options.allow_changes);
    return finished_step(topology, stored.step);
  });
  if (!last_step) return {};
  supervision.job.start.step = *last_step;
  return {fmt::format("The run in {} is finished, at step {}{}; {}give --overwrite to start again.",
                      topology.output.dir.string(), *last_step,
                      startup.allowed_changes.empty() ? "" : ", so the changes train nothing",
                      resumes ? "raise train.steps to go on, or " : ""),
          supervision.job.start.step == stored.step};
}

}  // namespace actorpp
