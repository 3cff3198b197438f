#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "actorpp/schedule.hpp"
#include "base/range.hpp"
#include "program/groups.hpp"
#include "program/shard_layout.hpp"

// What a worker does for one order of the supervisor. The engine, the simulator and the protocol
// tests all run these lists.
namespace actorpp {

/// A microbatch's activations, or their gradients, for `piece` to take.
struct StageInput {
  int piece = 0;
  int microbatch = 0;
  bool backward = false;
  auto operator<=>(const StageInput&) const = default;
};

inline StageInput input_of(const Action& action) {
  return {action.piece, action.microbatch, action.kind != ActionKind::Forward};
}

/// Takes up the order. Loading, saving and exporting happen here.
struct Begin {};

/// Runs some of an action's layers. A matrix over the vocabulary may be sharded by rows: the
/// instructions for its FSDP units then follow this one, and the layer runs them as it needs them.
struct Compute {
  Action action;
  Range layers;
  bool begins = false;  // the action
  bool ends = false;
  std::optional<ActionKind> half;  // B or W, where a fused backward runs a layer in two halves

  ActionKind kind() const { return half.value_or(action.kind); }
};

/// One layer's forward and another's backward, each of which computes while the other's tokens
/// travel to or from their experts.
struct Overlapped {
  Compute forward;
  Compute backward;
};

/// Sends the result of the last forward, or of the last backward.
struct Send {
  int stage = 0;
  StageInput input;
};
struct Receive {
  int stage = 0;
  StageInput input;
};

/// Starts making an FSDP unit's weights whole on the device. They are waited for in this order.
struct Unshard {
  FsdpUnit unit;
  bool gathers = false;  // else this worker has all shards, and only uploads them
};
struct WaitUnshard {
  FsdpUnit unit;
  int layer = 0;
  bool refreshes = false;  // ZeRO 1 and 2 keep what was gathered until the next update
};
struct Reshard {
  FsdpUnit unit;
  int layer = 0;
};

/// Makes the zeroed buffer that one W of ZeRO 2 or 3 writes into.
struct AllocateGradient {
  FsdpUnit unit;
  int layer = 0;
};
/// Starts an all-reduce of the gradient that `layer` has of a unit. Under ZeRO it is a
/// reduce-scatter over the data-parallel group, and other groups all-reduce the worker's shard.
struct ReduceGradient {
  FsdpUnit unit;
  int layer = 0;
  GroupKind group = GroupKind::DataParallel;
  int number = 0;
};
struct WaitReduce {
  std::optional<int> number;  // empty: all that are under way
};
/// Adds the gradients of a tied bucket's uses on this worker to that of the first.
struct SumUses {
  int bucket = 0;
};
struct GradientNorm {};
/// In a step that runs ahead it only previews the update: layers read the new weights, and the
/// gradients and the optimizer's state stay as they are.
struct OptimizerStep {};
/// In such a step, waits for the supervisor's Verdict, and makes the update if that holds.
struct Validate {};

/// A rebalance moves a bucket's weights and optimizer state.
struct SendBucket {
  int stage = 0;
  int bucket = 0;
};
struct ReceiveBucket {
  int bucket = 0;
};

/// Answers the supervisor.
struct Finish {};

using Instruction =
    std::variant<Begin, Compute, Send, Receive, Unshard, WaitUnshard, Reshard, AllocateGradient,
                 ReduceGradient, WaitReduce, SumUses, GradientNorm, OptimizerStep, SendBucket,
                 ReceiveBucket, Finish, Overlapped, Validate>;
using Program = std::vector<Instruction>;

/// As "the forward of microbatch 2".
std::string describe(const Instruction& instruction);

}  // namespace actorpp
