#pragma once

#include <span>
#include <vector>

#include "actorpp/schedule.hpp"

namespace actorpp {

struct Timing {
  double makespan = 0;
  double span = 0;                       // the longest stage, from its first start to its last end
  double bubble = 0;                     // 1 - the stages' mean busy time / makespan
  std::vector<double> busy;              // by stage
  std::vector<double> peak_memory;       // by stage
  std::vector<std::vector<Span>> spans;  // by stage, if asked for
};

enum class KeepSpans : bool { No, Yes };

/// An action starts when its stage is free and its input has ended, plus the transfer if that came
/// from another stage. Transfers occupy nobody. `schedule` is verified, and `costs` is by piece.
Timing time_schedule(const Schedule& schedule, std::span<const PieceCost> costs,
                     KeepSpans keep_spans = KeepSpans::No);

/// The most that one stage holds, which its order alone decides.
double peak_memory(std::span<const Action> actions, std::span<const PieceCost> costs);

/// How many of each stage's actions can run: all, unless the schedule deadlocks.
std::vector<size_t> runnable_actions(const Schedule& schedule);

inline double duration(ActionKind kind, const PieceCost& cost) {
  switch (kind) {
    case ActionKind::Forward:
      return cost.forward;
    case ActionKind::BackwardInput:
      return cost.backward_input;
    case ActionKind::BackwardWeight:
      return cost.backward_weight;
    case ActionKind::Backward:
      break;
  }
  return cost.backward_input + cost.backward_weight;
}

/// What a stage holds after an action, less what it held before.
inline double memory_change(ActionKind kind, const PieceCost& cost) {
  const double until_weight = cost.memory_until_weight.value_or(cost.memory);
  switch (kind) {
    case ActionKind::Forward:
      return cost.memory;
    case ActionKind::BackwardInput:
      return until_weight - cost.memory;
    case ActionKind::BackwardWeight:
      return -until_weight;
    case ActionKind::Backward:
      break;
  }
  return -cost.memory;
}

/// The neighbouring piece whose output an action needs, or -1.
inline int input_piece(const Action& action, int pieces) {
  if (action.kind == ActionKind::Forward) return action.piece - 1;
  if (action.kind == ActionKind::BackwardWeight || action.piece + 1 == pieces) return -1;
  return action.piece + 1;
}

/// The neighbouring piece that needs an action's output, or -1.
inline int output_piece(const Action& action, int pieces) {
  if (action.kind == ActionKind::BackwardWeight) return -1;
  if (action.kind != ActionKind::Forward) return action.piece - 1;
  return action.piece + 1 == pieces ? -1 : action.piece + 1;
}

/// The time between neighbouring pieces, in either direction.
inline double transfer_time(const std::vector<int>& stage_of_piece,
                            std::span<const PieceCost> costs, int from, int to) {
  if (stage_of_piece[from] == stage_of_piece[to]) return 0;
  return costs[from < to ? from : to].transfer;
}

}  // namespace actorpp
