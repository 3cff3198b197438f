#include "schedule/search.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "actorpp/error.hpp"
#include "schedule/fixed.hpp"
#include "schedule/timing.hpp"

namespace actorpp {

std::vector<std::vector<int>> searched_placements(int stages, std::optional<int> virtual_stages) {
  std::vector<std::vector<int>> placements;
  for (const int pieces : {1, 2}) {
    if (pieces > 1 && stages == 1) break;
    for (const auto place : {v_placement, looped_placement}) {
      std::vector<int> placement = place(stages, virtual_stages.value_or(pieces));
      if (std::ranges::count(placements, placement) == 0) placements.push_back(placement);
    }
  }
  return placements;
}

Schedule search_schedule(const ScheduleRequest& request) {
  const auto placement = request.stage_of_piece.empty()
                             ? searched_placements(request.stages, request.virtual_stages).front()
                             : request.stage_of_piece;
  const int lanes = static_cast<int>(placement.size()) / request.stages;
  const auto costs =
      request.costs.empty() ? equal_piece_costs(placement, request.whole_share) : request.costs;
  std::optional<Schedule> best;
  double shortest = 0;
  for (const FixedSchedule& fixed : fixed_schedules()) {
    if (!fixed.takes(lanes) || fixed.placement(request.stages, lanes) != placement) continue;
    Schedule schedule = fixed.generate(request.stages, request.chunks, lanes);
    const Timing timing = time_schedule(schedule, costs);
    if (request.memory_limit && std::ranges::max(timing.peak_memory) > *request.memory_limit)
      continue;
    if (best && timing.makespan >= shortest) continue;
    best = std::move(schedule);
    shortest = timing.makespan;
  }
  if (!best) throw InputError("schedule auto: no order fits the memory limit");
  return *best;
}

}  // namespace actorpp
