#pragma once

#include <optional>

#include "nn/pass.hpp"
#include "spec/components/components.hpp"

namespace actorpp::nn {

/// This worker's experts, with their adapters. Of tensor-parallel ones it gives a partial sum.
class Experts {
 public:
  Experts(const LayerWeights& weights, const ExpertsSpec& spec);

  /// The rows of x are sorted by expert, and each has `counts` of them.
  Variable operator()(Pass& pass, const Variable& x, const at::Tensor& counts) const;

 private:
  struct Stack {
    Weight weight;
    Weight bias;
    Weight lora_down;  // [experts, rank, inputs]
    Weight lora_up;    // [outputs, rank, experts], as PEFT has it
  };

  static Stack find_stack(const LayerWeights& weights, const std::string& name, bool biased);
  Variable multiply(Pass& pass, const Stack& stack, const Variable& x,
                    const at::Tensor& ends) const;
  Variable clamped_swiglu(Pass& pass, const Variable& x) const;

  ExpertsSpec spec_;
  Stack gate_up_;
  Stack down_;
  double adapter_scale_;
};

}  // namespace actorpp::nn
