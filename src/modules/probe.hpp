#pragma once

#include <functional>
#include <vector>

#include "nn/layer.hpp"
#include "spec/model_spec.hpp"

namespace actorpp::modules {

struct ProbedLayer {
  std::function<ForwardResult(const Values&)> forward;
  std::vector<at::Tensor> state;  // its parameters and buffers
  /// Where its W leaves the parameters' gradients, if it has any.
  std::vector<at::Tensor>* weight_gradients = nullptr;
};

struct ProbeResult {
  LayerLoad load;
  /// Parameters' gradients that B computes and W adds. They are held whatever the number of
  /// samples, so `load` leaves them out.
  int64_t queued_gradient_bytes = 0;
  Values outputs;
  bool differentiable = false;
};

/// What one of the `samples` in `inputs` costs in F, B and W, by counting their products and the
/// memory that they leave allocated. Nothing is timed, so every rank finds the same.
ProbeResult probe_layer(const ProbedLayer& layer, const Values& inputs, int64_t samples);

}  // namespace actorpp::modules
