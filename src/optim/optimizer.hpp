#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "actorpp/optimizer.hpp"
#include "actorpp/topology.hpp"
#include "protocol/messages.hpp"
#include "spec/model_spec.hpp"

namespace actorpp {

/// Some elements of one parameter. The tensors are flat, and on one device.
struct ShardUpdate {
  const ParameterSpec* parameter = nullptr;
  at::Tensor weight;
  at::Tensor gradient;
  std::vector<at::Tensor> state;  // in the order of `GroupOptimizer::state`
  at::Tensor rounded;             // if defined, takes the new weights in bf16 or fp16
};

/// An optimizer's work on each element by itself, so that any shard will do.
class GroupOptimizer {
 public:
  virtual ~GroupOptimizer() = default;

  /// The names of what it keeps for each element, which live as long as it does.
  virtual std::vector<std::string_view> state(const BucketSpec& bucket) const = 0;

  /// Whether Muon's step comes before `update`, and leaves its direction in the bucket's gradient.
  virtual bool orthogonalizes(const BucketSpec& /*bucket*/) const { return false; }
  /// False if `update` may look at a whole shard, as a user's may.
  virtual bool is_elementwise() const { return false; }
  /// The shards are in order, and lie in the same flat buffers. Leaves the gradients zeroed.
  virtual void update(const protocol::Update& step, std::vector<ShardUpdate> shards) const = 0;
};

/// The user's `own`, or else the topology's. Throws InputError.
std::unique_ptr<GroupOptimizer> make_optimizer(const Topology::Optimizer& settings,
                                               const std::optional<Optimizer>& own);

}  // namespace actorpp
