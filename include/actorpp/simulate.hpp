#pragma once

#include <optional>
#include <vector>

#include "actorpp/schedule.hpp"

namespace actorpp {

/// One step's pipeline, in the units of its costs.
struct Timing {
  double makespan = 0;
  double span = 0;                       // the longest stage, from its first start to its last end
  double bubble = 0;                     // 1 - the stages' mean busy time / period or makespan
  std::vector<double> busy;              // by stage
  std::vector<double> peak_memory;       // by stage
  std::vector<std::vector<Span>> spans;  // by stage
  /// Only without a barrier: the time from one step's end to the next's in a steady run.
  std::optional<double> period;
};

/// Runs one step through the state machines of a real run, on a virtual clock. `costs` is by piece;
/// see equal_piece_costs. Throws InputError.
Timing simulate(const Schedule& schedule, const std::vector<PieceCost>& costs);
/// The same, and the period of a run with pipeline.barrier = false.
Timing simulate_without_barrier(const Schedule& schedule, const std::vector<PieceCost>& costs);

}  // namespace actorpp
