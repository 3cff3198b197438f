#include "plan/search/default_layout.hpp"

#include <algorithm>
#include <optional>

#include "dsl/settings.hpp"
#include "plan/resolve/devices.hpp"
#include "plan/search/pins.hpp"
#include "plan/search/planner.hpp"

namespace actorpp {
namespace {

/// Nobody has checked this layout against the machine, which may have other work.
constexpr double usable_memory = 0.75;
/// More workers and larger microbatches both take memory, so they must be this much faster.
constexpr double gain_for_more_workers = 0.02;
constexpr double gain_for_fewer_chunks = 0.03;

/// Threads divide a worker's arithmetic. What it reads then comes from other cores' caches, so
/// that part is not divided.
Cluster cluster_of(const Topology& topology, int ranks, int workers_per_rank,
                   const NodeShare& share) {
  const int threads = worker_threads(topology, workers_per_rank, share.cores);
  Cluster cluster{
      .ranks = ranks * workers_per_rank,
      .rank_bytes = usable_memory * static_cast<double>(share.memory_bytes) / workers_per_rank};
  if (const std::optional<double> limit = topology.parallel.memory_limit) {
    cluster.rank_bytes = std::min(cluster.rank_bytes, *limit / workers_per_rank);
  }
  Hardware& hardware = cluster.hardware;
  hardware.flops_per_second *= threads;
  hardware.bf16_flops_per_second *= threads;
  hardware.fp8_flops_per_second *= threads;
  return cluster;
}

std::optional<Plan> first_plan_of(const Topology& topology, const ModelSpec& model,
                                  const Cluster& cluster) {
  std::vector<Plan> plans = best_plans(topology, model, cluster, 1);
  if (plans.empty()) return std::nullopt;
  return std::move(plans.front());
}

/// The plan with its microbatches halved for as long as that costs little.
Plan with_small_microbatches(Plan plan, const ModelSpec& model, const Cluster& cluster) {
  const double limit = plan.step.seconds() * (1 + gain_for_fewer_chunks);
  while (true) {
    Topology halved = plan.topology;
    const int chunks = 2 * plan.layout.schedule.chunks;
    if (chunks > std::min<int64_t>(replica_samples(halved, plan.layout.replicas), max_chunks)) {
      return plan;
    }
    halved.pipeline.chunks = chunks;
    for (const char* key :
         {"pipeline.chunks", "pipeline.stages", "parallel.zero", "parallel.expert"}) {
      pin(halved, key);
    }
    std::optional<Plan> next = first_plan_of(halved, model, cluster);
    if (!next || next->step.seconds() > limit) return plan;
    plan = std::move(*next);
  }
}

}  // namespace

bool is_layout_key(const std::string& key) {
  return (key.starts_with("pipeline.") || key.starts_with("parallel.")) &&
         key != "pipeline.device" && key != "parallel.memory_limit";
}

bool states_layout(const Topology& topology) {
  // A program's assignments have no origin.
  Topology plain = topology;
  plain.pipeline = {};
  plain.parallel = {};
  return std::ranges::any_of(topology.origins, is_layout_key,
                             [](const auto& origin) { return origin.first; }) ||
         std::ranges::any_of(differing_keys(topology, plain), is_layout_key);
}

Topology with_default_layout(const Topology& topology, const ModelSpec& model, int ranks,
                             const NodeShare& share) {
  // Where ranks take turns on the cores, the system's scheduler decides the step's time.
  if (share.cores < 1) return topology;
  // These axes have been slower than replicas on the CPU, and their predictions are less sure.
  Topology open = topology;
  for (const char* key : {"parallel.tensor", "parallel.sequence"}) pin(open, key);
  // Running ahead gains only while nothing is clipped, which the user is left to judge.
  pin(open, "pipeline.barrier");

  // Whoever gives train.threads has said how many cores a rank is to use.
  const int cores = topology.train.threads ? 1 : static_cast<int>(share.cores);
  std::optional<Plan> best;
  Cluster best_cluster;
  for (int workers = 1; workers <= std::min(cores, max_workers / ranks); ++workers) {
    if (cores % workers != 0) continue;
    const Cluster cluster = cluster_of(topology, ranks, workers, share);
    std::optional<Plan> plan = first_plan_of(open, model, cluster);
    if (!plan) continue;
    if (best && plan->step.seconds() > best->step.seconds() * (1 - gain_for_more_workers)) continue;
    best = std::move(plan);
    best_cluster = cluster;
  }
  if (!best) return topology;
  Topology planned = with_small_microbatches(std::move(*best), model, best_cluster).topology;
  planned.origins = topology.origins;
  return planned;
}

int worker_threads(const Topology& topology, int workers_per_rank, double cores) {
  return topology.train.threads.value_or(std::max(1, static_cast<int>(cores / workers_per_rank)));
}

}  // namespace actorpp
