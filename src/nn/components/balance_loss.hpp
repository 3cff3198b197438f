#pragma once

#include "nn/pass.hpp"
#include "spec/components/components.hpp"
#include "spec/model_spec.hpp"

namespace actorpp::nn {

/// The auxiliary loss of moe.balance = "sample". transformers pools all layers' routers before it
/// multiplies, so no layer knows its own gradient: each hands on its sums, and the head takes the
/// loss.
class BalanceLoss {
 public:
  explicit BalanceLoss(const ModelSpec& model);

  /// Hands on one layer's part. Each of `rows` has its `probabilities` for all experts, and its
  /// `choices`.
  static void add_layer(Pass& pass, Rows rows, const Variable& probabilities,
                        const at::Tensor& choices);

  /// Seeds the backward, and returns this worker's part of the step's mean, before the
  /// coefficient. It is undefined where there is no such loss.
  at::Tensor operator()(Pass& pass, std::span<const int64_t> lengths) const;

 private:
  RouterSpec router_;
  double coefficient_;
};

}  // namespace actorpp::nn
