#include "plan/resolve/split.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "schedule/timing.hpp"

namespace actorpp {
namespace {

constexpr int64_t refining_effort = 2'000'000;  // actions and blocks looked at
constexpr double least_gain = 0.01;             // below this, keep the more even split

/// How many microbatches each piece holds when its stage holds most.
std::vector<double> pieces_in_flight(const Schedule& schedule) {
  std::vector<double> held(schedule.pieces());
  for (const std::vector<Action>& actions : schedule.actions) {
    double total = 0;
    double peak = 0;
    size_t peak_end = 0;
    for (size_t index = 0; index < actions.size(); ++index) {
      total += memory_change(actions[index].kind, {});
      if (total <= peak) continue;
      peak = total;
      peak_end = index + 1;
    }
    for (size_t index = 0; index < peak_end; ++index) {
      held[actions[index].piece] += memory_change(actions[index].kind, {});
    }
  }
  return held;
}

}  // namespace

void set_blocks(Layout& layout, std::vector<int> blocks, const Recompute& recompute) {
  if (const auto* counts = std::get_if<std::vector<int>>(&recompute)) {
    layout.recompute = *counts;
    for (size_t piece = 0; piece < blocks.size(); ++piece) {
      layout.recompute[piece] = std::min(layout.recompute[piece], blocks[piece]);
    }
  } else {
    layout.recompute = std::get<bool>(recompute) ? blocks : std::vector<int>(blocks.size());
  }
  layout.blocks = std::move(blocks);
}

std::vector<int> least_blocks(int pieces, const Recompute& recompute) {
  const auto* counts = std::get_if<std::vector<int>>(&recompute);
  std::vector<int> least = counts != nullptr ? *counts : std::vector<int>(pieces);
  for (int piece = 1; piece + 1 < pieces; ++piece) least[piece] = std::max(least[piece], 1);
  return least;
}

std::vector<int> even_split(int blocks, int pieces) {
  std::vector<int> split(pieces, blocks / pieces);
  const int first = blocks + 2 == pieces ? 1 : 0;
  for (int extra = 0; extra < blocks % pieces; ++extra) ++split[first + extra];
  return split;
}

PartitionProblem split_problem(const ModelSpec& model, const std::vector<int>& placement,
                               const Costs& costs, const Recompute& recompute) {
  // A fused backward hides the most, so no schedule's stage has less to do.
  const auto paid = [&](size_t layer, bool recomputed) {
    return costs.paid(static_cast<int>(layer), {recomputed, true});
  };
  PartitionProblem problem;
  problem.workers.resize(std::ranges::max(placement) + 1);
  for (int stage = 0; stage < std::ssize(problem.workers); ++stage) {
    problem.workers[stage].slowdown = costs.slowdown_of(stage);
  }
  problem.workers[placement.front()].fixed_seconds += paid(0, false).compute();
  problem.workers[placement.back()].fixed_seconds += paid(model.layers.size() - 1, false).compute();

  const bool all_recomputed = recompute == Recompute(true);
  double bridge_seconds = 0;
  double mean_forward = 0;
  const int blocks = model.blocks();
  for (size_t layer = 1; layer + 1 < model.layers.size(); ++layer) {
    const bool is_block = model.layers[layer].kind == LayerKind::Block;
    const LayerCost cost = paid(layer, is_block && all_recomputed);
    if (!is_block) {
      bridge_seconds += cost.compute();
      continue;
    }
    problem.blocks.push_back({.seconds = std::exchange(bridge_seconds, 0) + cost.compute()});
    mean_forward += cost.forward / blocks;
  }

  const auto* counts = std::get_if<std::vector<int>>(&recompute);
  const std::vector<int> least = least_blocks(static_cast<int>(placement.size()), recompute);
  for (size_t piece = 0; piece < placement.size(); ++piece) {
    problem.pieces.push_back({.worker = placement[piece], .least_blocks = least[piece]});
    if (counts == nullptr) continue;
    problem.workers[placement[piece]].fixed_seconds += (*counts)[piece] * mean_forward;
  }
  return problem;
}

void limit_memory(PartitionProblem& problem, const Topology& topology, const MemoryModel& memory,
                  const Layout& layout, bool recomputed, double worker_bytes) {
  const ModelSpec& model = memory.parts().busiest();
  const Schedule& schedule = layout.schedule;
  const double samples = std::ceil(microbatch_samples(topology, layout.replicas, schedule.chunks));
  const std::vector<double> in_flight = pieces_in_flight(schedule);
  for (int piece = 0; piece < schedule.pieces(); ++piece) {
    problem.pieces[piece].in_flight = in_flight[piece];
  }

  double working_bytes = 0;  // of the one block whose backward is running
  std::vector<int> layers;   // a block, after its bridge
  auto block = problem.blocks.begin();
  const int head = static_cast<int>(model.layers.size()) - 1;
  for (int layer = 1; layer < head; ++layer) {
    layers.push_back(layer);
    if (model.layers[layer].kind != LayerKind::Block) continue;
    block->state_bytes = memory.state(std::exchange(layers, {}), layout.data_parallel()).total();
    block->activation_bytes = samples * held_bytes(model, layer, recomputed);
    working_bytes = std::max(working_bytes,
                             memory.working_bytes(model, layer, samples) - block->activation_bytes);
    ++block;
  }

  for (int stage = 0; stage < schedule.stages(); ++stage) {
    std::vector<int> ends;
    double fixed_bytes = working_bytes;
    if (schedule.stage_of_piece.front() == stage) ends.push_back(0);
    if (schedule.stage_of_piece.back() == stage) {
      ends.push_back(head);
      fixed_bytes += in_flight.back() * memory.saved_bytes(model, head, false, samples);
    }
    fixed_bytes += memory.in_transit(layout.data_parallel()).total();
    problem.workers[stage].free_bytes =
        worker_bytes - fixed_bytes - memory.state(ends, layout.data_parallel()).total();
  }
}

std::vector<int> refine_split(std::vector<int> blocks, const std::vector<int>& least,
                              const Schedule& schedule, const SplitSeconds& seconds) {
  int64_t effort_each = 10 * std::accumulate(blocks.begin(), blocks.end(), int64_t{0});
  for (const std::vector<Action>& actions : schedule.actions) effort_each += std::ssize(actions);
  int64_t tries = refining_effort / effort_each;
  if (tries < 2) return blocks;

  const int pieces = static_cast<int>(blocks.size());
  for (double shortest = seconds(blocks);;) {
    std::optional<std::vector<int>> best;
    double target = shortest * (1 - least_gain);
    // Near pieces first, so that a limited effort is spread over the whole pipeline.
    for (int distance = 1; distance < pieces && tries > 0; ++distance) {
      for (int from = 0; from < pieces && tries > 0; ++from) {
        if (blocks[from] <= least[from]) continue;
        std::vector<int> moved = blocks;
        --moved[from];
        ++moved[(from + distance) % pieces];
        --tries;
        if (const double time = seconds(moved); time < target) {
          shortest = target = time;
          best = std::move(moved);
        }
      }
    }
    if (!best) return blocks;
    blocks = std::move(*best);
  }
}

}  // namespace actorpp
