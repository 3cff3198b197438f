#include "plan/rebalance/resplit.hpp"

#include <algorithm>
#include <ranges>

#include "cost/step_time.hpp"
#include "plan/resolve/split.hpp"

namespace actorpp {
namespace {

/// Within the first rank.
double workers_per_device(const Layout& layout) {
  if (layout.devices.empty()) return layout.workers_per_rank();
  auto own = std::views::take(std::views::all(layout.devices), layout.workers_per_rank());
  return static_cast<double>(std::ranges::count(own, layout.devices.front()));
}

}  // namespace

Layout resplit(const Topology& topology, const MemoryModel& memory, const Layout& current,
               const Costs& costs, double rank_bytes) {
  constexpr size_t max_dead_ends = 200;  // a run is waiting
  const ModelSpec& model = memory.parts().busiest();
  const std::vector<double> bytes_now = memory.ranks(current);
  const Recompute& recompute = topology.pipeline.recompute;
  Layout layout = current;
  const auto seconds = [&](const std::vector<int>& blocks) {
    set_blocks(layout, blocks, recompute);
    const std::vector<double> bytes = memory.ranks(layout);
    for (int rank = 0; rank < layout.ranks; ++rank) {
      if (bytes[rank] > bytes_now[rank] &&
          bytes[rank] + memory.overhead_bytes(layout, layout.stages(), bytes[rank]) > rank_bytes) {
        return std::numeric_limits<double>::infinity();
      }
    }
    return predict_step(model, layout, costs).seconds();
  };

  const bool recomputed = current.recompute == current.blocks;
  PartitionProblem problem =
      split_problem(model, current.schedule.stage_of_piece, costs, recomputed);
  limit_memory(
      problem, topology, memory, current, recomputed,
      memory.tensor_room(current, current.stages(), rank_bytes) / workers_per_device(current));
  std::vector<int> start = partition(problem, max_dead_ends).value_or(current.blocks);
  if (start != current.blocks && seconds(start) >= seconds(current.blocks)) start = current.blocks;
  const std::vector<int> least = least_blocks(current.schedule.pieces(), false);
  set_blocks(layout, refine_split(start, least, current.schedule, seconds), recompute);
  return layout.blocks == current.blocks ? current : layout;
}

}  // namespace actorpp
