#pragma once

#include <cstdint>

#include "actorpp/schedule.hpp"
#include "program/instruction.hpp"
#include "program/placement.hpp"

namespace actorpp {

/// Under ZeRO 1 and 2, the weights whose other shards have changed since they were gathered.
enum class Stale : uint8_t { None, Trained, All };

/// One worker's instructions for `schedule`, which is the layout's or `forward_only`. A step
/// that runs `ahead` starts before the last one's update, and includes that.
Program lower(const Schedule& schedule, const Placement& placement, const Sharding& sharding,
              Backend backend, Stale stale, bool ahead = false);

/// The forwards of `chunks` microbatches, for evaluating and decoding.
Schedule forward_only(const Schedule& schedule, int chunks);

/// One stage's instructions for a rebalance.
Program lower_move(const Placement& before, const Placement& after, int stage);

// Where a stage's Sends and Receives go: a list before each of its actions, and one after the last.
// The list between the actions of an overlapped pair is empty.

/// For messages, which are buffered: each Receive just before its action, each Send just after.
std::vector<Program> transfers_when_needed(const Schedule& schedule, int stage);

/// For NCCL. A GPU may run its kernels one at a time, and each spins until its match runs, so two
/// stages that both send and then receive would hang. In one order that all stages share, the
/// earliest unfinished transfer is at the front on both of its stages, and so always ends.
std::vector<Program> transfers_in_global_order(const Schedule& schedule, int stage);

}  // namespace actorpp
