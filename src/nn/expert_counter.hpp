#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <vector>

#include "actorpp/events.hpp"

namespace actorpp {

/// Counts the tokens that a worker's routers send to each expert in a step. The counts stay on the
/// device, at addresses that a CUDA graph may keep.
class ExpertCounter {
 public:
  void add(int layer, const at::Tensor& tokens);
  /// Starts the step's counts on their way to the host, and the next step's from zero.
  void end_step();
  /// Those counts, once the device has got that far. They are given only once.
  std::vector<ExpertLoad> take();
  /// When layers move.
  void clear() { by_layer_.clear(); }

 private:
  std::map<int, at::Tensor> by_layer_;
  at::Tensor downloaded_;
};

}  // namespace actorpp
