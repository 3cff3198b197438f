#include "nn/components/norm.hpp"

#include "nn/functions.hpp"

#include <utility>

#include "nn/parallel/tensor_rows.hpp"

namespace actorpp::nn {

Norm::Norm(const LayerWeights& weights, const NormSpec& spec)
    : kind_(spec.layer_norm ? ops::NormKind::Layer : ops::NormKind::RootMeanSquare),
      epsilon_(spec.epsilon),
      weight_(weights.at(spec.module + ".weight")),
      bias_(weights.find(spec.module + ".bias")),
      partial_gradient_(weights.parameter(spec.module + ".weight").partial_gradient),
      zero_centered_(spec.zero_centered) {}

Variable Norm::operator()(Pass& pass, const Variable& x) const {
  return record(pass, x, ops::norm(kind_, x.value, gain(), bias_.value, epsilon_));
}

Variable Norm::after_adding(Pass& pass, Variable& x, const Variable& branch) const {
  ops::Normalized normalized =
      ops::add_norm(kind_, x.value, branch.value, gain(), bias_.value, epsilon_);
  x = record_sum(pass, x, branch, normalized.sum);
  return record(pass, x, std::move(normalized));
}

Variable Norm::record(Pass& pass, const Variable& x, ops::Normalized normalized) const {
  Variable result{std::move(normalized.output), x.rows};
  if (!x.requires_grad() && !pass.learns(weight_)) return result;

  // The tensor workers' gradients are summed later. If each computes the same, only worker 0 adds.
  const ProcessGroup* group = pass.context().tensor_group;
  const bool adds = partial_gradient_ || is_sequence_parallel(pass.context()) || group == nullptr ||
                    group->rank() == 0;
  pass.tape().record(result, [this, adds, input = x.value, slot = x.slot,
                              statistics = std::move(normalized.statistics)](
                                 Tape& tape, const at::Tensor& gradient) {
    at::Tensor unwanted;
    at::Tensor& total = slot == no_slot ? unwanted : tape.collected(slot);
    ops::NormGradients gradients =
        ops::norm_backward(kind_, gradient, input, gain(), statistics, total);
    total = std::move(gradients.input);
    if (!adds) return;
    if (weight_.gradient.defined()) {
      tape.defer([sum = weight_.gradient, part = std::move(gradients.weight)] {
        ops::add_rows(sum, part);
      });
    }
    if (bias_.gradient.defined()) {
      tape.defer(
          [sum = bias_.gradient, part = std::move(gradients.bias)] { ops::add_rows(sum, part); });
    }
  });
  return result;
}

}  // namespace actorpp::nn
