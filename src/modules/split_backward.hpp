#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <vector>

#include "modules/differentiate.hpp"

namespace actorpp::modules {

/// Gradients are undefined where none arrives.
struct SplitBackward {
  std::vector<at::Tensor> input_gradients;
  /// W, to be called once. It owns the part of the graph that is left, and nothing else.
  std::function<std::vector<at::Tensor>()> parameter_gradients;
};

/// Runs B of a graph, which it takes apart. Every gradient is computed once, in B or in W.
/// `transient` are tensors that may have lost or changed their values by W, so that whatever might
/// read one runs in B.
SplitBackward split_backward(Seeds seeds, const Edges& inputs, const Edges& parameters,
                             const std::vector<at::Tensor>& transient);

}  // namespace actorpp::modules
