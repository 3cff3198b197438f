#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "actorpp/schedule.hpp"

namespace actorpp {

/// Says where a stage's `index`th action was written, for messages.
using LocateAction = std::function<std::string(int stage, size_t index)>;

/// As verify(schedule), with messages that start with `origin`.
void verify(const Schedule& schedule, const std::string& origin, const LocateAction& locate);

/// Refuses sizes that no schedule may have, before anything of that size is made.
void check_schedule_size(const std::string& origin, int64_t stages, int64_t pieces, int64_t chunks);

/// Every piece is on a stage, and every stage has a piece.
void check_placement(const std::string& origin, const std::vector<int>& stage_of_piece, int stages);

}  // namespace actorpp
