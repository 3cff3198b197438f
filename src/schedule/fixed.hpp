#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "actorpp/schedule.hpp"

namespace actorpp {

/// Pieces go round the stages again and again: 0 1 2 0 1 2.
std::vector<int> looped_placement(int stages, int virtual_stages);
/// Pieces turn back at either end: 0 1 2 2 1 0.
std::vector<int> v_placement(int stages, int virtual_stages);

class StageOrder;

/// A schedule whose order does not depend on costs.
struct FixedSchedule {
  std::string_view name;
  void (*order)(StageOrder&) = nullptr;
  std::vector<int> (*placement)(int stages, int virtual_stages) = looped_placement;
  int default_virtual_stages = 1;
  bool any_virtual_stages = false;
  bool overlaps = false;  // forwards with backwards

  bool takes(int virtual_stages) const {
    return any_virtual_stages || virtual_stages == default_virtual_stages;
  }
  Schedule generate(int stages, int chunks, int virtual_stages) const;
};

std::span<const FixedSchedule> fixed_schedules();

}  // namespace actorpp
