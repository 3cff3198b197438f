#pragma once

#include <optional>
#include <vector>

#include "actorpp/schedule.hpp"

namespace actorpp {

/// The placements that `auto` chooses among, fewest pieces first.
std::vector<std::vector<int>> searched_placements(int stages, std::optional<int> virtual_stages);

/// `auto`: the shortest makespan or period found within the memory limit. The effort is counted in
/// actions, never in seconds, so every rank finds the same schedule.
Schedule search_schedule(const ScheduleRequest& request);

}  // namespace actorpp
