#pragma once

#include <vector>

#include "actorpp/schedule.hpp"

namespace actorpp {

/// One step's pipeline, in the units of its costs.
struct Timing {
  double makespan = 0;
  double span = 0;                       // the longest stage, from its first start to its last end
  double bubble = 0;                     // 1 - the stages' mean busy time / makespan
  std::vector<double> busy;              // by stage
  std::vector<double> peak_memory;       // by stage
  std::vector<std::vector<Span>> spans;  // by stage
};

/// Runs one step through the state machines of a real run, on a virtual clock. `costs` is by piece;
/// see equal_piece_costs. Throws InputError.
Timing simulate(const Schedule& schedule, const std::vector<PieceCost>& costs);

}  // namespace actorpp
