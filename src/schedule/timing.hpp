#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "actorpp/schedule.hpp"
#include "actorpp/simulate.hpp"

namespace actorpp {

enum class KeepSpans : bool { No, Yes };

/// Sums up the spans of a step that starts at 0. It refers to `costs`, which is by piece.
class TimingRecorder {
 public:
  TimingRecorder(const Schedule& schedule, std::span<const PieceCost> costs, KeepSpans keep_spans);

  /// Each stage's spans come in order.
  void add(int stage, const Span& span);
  Timing finish() &&;

 private:
  std::span<const PieceCost> costs_;
  std::vector<double> first_begin_;  // by stage
  std::vector<double> held_;         // by stage
  Timing timing_;
};

/// An action starts when its stage is free and its input has ended, plus the transfer if that came
/// from another stage. Transfers occupy nobody. `schedule` is verified, and `costs` is by piece.
/// `sizes`, if given, multiplies each microbatch's compute.
Timing time_schedule(const Schedule& schedule, std::span<const PieceCost> costs,
                     KeepSpans keep_spans = KeepSpans::No, std::span<const double> sizes = {});

/// What follows the stages' last actions.
struct StepTails {
  std::vector<double> seconds;   // by stage: reducing and updating; empty: none
  std::vector<int> tied_stages;  // these share a trained weight, so they wait for each other first
};

/// The time from one step's end to the next's, once a run without a barrier is steady. Where that
/// takes very many steps, it is an upper bound.
double steady_period(const Schedule& schedule, std::span<const PieceCost> costs,
                     std::span<const double> sizes = {}, const StepTails& tails = {});

/// Makes the bubble a share of `period`.
void set_period(Timing& timing, double period);

/// Throws InputError unless each piece has a cost, none negative or absurd.
void check_costs(std::span<const PieceCost> costs, int pieces);

/// The most that one stage holds, which its order alone decides.
double peak_memory(std::span<const Action> actions, std::span<const PieceCost> costs);

/// By stage, the index of the action whose input never comes, or else the number of its actions.
std::vector<size_t> runnable_actions(const Schedule& schedule);

/// Whether the stage's action at `index` overlaps the next one.
inline bool begins_pair(const Schedule& schedule, int stage, size_t index) {
  return !schedule.overlapped.empty() &&
         std::ranges::binary_search(schedule.overlapped[stage], static_cast<int>(index));
}

/// The `duration` of the stage's action at `index`, less what the other half of its pair hides.
double action_seconds(const Schedule& schedule, int stage, size_t index,
                      std::span<const PieceCost> costs);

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

/// Without a barrier, whether the action may run before the last step's norm is known. A backward
/// writes gradients, and so may the loss.
inline bool may_run_ahead(const Action& action, int pieces) {
  return action.kind == ActionKind::Forward && action.piece + 1 < pieces;
}
/// Whether the stage starts with such an action.
inline bool speculates(const Schedule& schedule, int stage) {
  return may_run_ahead(schedule.actions[stage].front(), schedule.pieces());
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
