#include "nn/components/magnitude.hpp"

#include <utility>

#include "comm/process_group.hpp"
#include "ops/ops.hpp"

namespace actorpp::nn {

const at::Tensor& Magnitude::inverse_norms(const Pass& pass) const {
  const auto& [base, transposed, down, up, scale, row_parallel] = direction_;
  const int64_t revision = *down.revision + *up.revision;
  if (std::exchange(revision_, revision) == revision) return inverse_norms_;
  const at::Tensor matrix = base.dense();
  const at::Tensor adapted =
      (transposed ? matrix.t() : matrix)
          .to(at::kFloat)
          .addmm(up.value.to(at::kFloat), down.value.to(at::kFloat), 1, scale);
  // In float64, which a group that sends fp8 leaves exact.
  at::Tensor squares = adapted.square_().sum(1).to(at::kDouble);
  if (row_parallel) squares = pass.context().tensor_group->all_reduce(squares).wait();
  return inverse_norms_ = squares.rsqrt().to(at::kFloat);
}

Variable Magnitude::operator()(Pass& pass, const Variable& product) const {
  const at::Tensor inverse = inverse_norms(pass);
  const at::Tensor factors = inverse.mul(magnitude_.value);
  // Near 1, a factor in 16 bits would be off by up to 0.4%, so it multiplies in fp32.
  const auto scaled = [factors](const at::Tensor& x) { return x.mul(factors).type_as(x); };
  Variable result = product.with(scaled(product.value));
  if (bias_.value.defined()) result.value.add_(bias_.value);
  if (!product.requires_grad() && !pass.learns(magnitude_)) return result;

  pass.tape().record(result, [this, scaled, inverse, slot = product.slot,
                              input = pass.learns(magnitude_) ? product.value : at::Tensor()](
                                 Tape& tape, const at::Tensor& gradient) {
    if (slot != no_slot) tape.accumulate(slot, scaled(gradient));
    if (input.defined()) {
      tape.defer(
          [sum = magnitude_.gradient,
           part = gradient.to(at::kFloat).mul(input).sum(0).mul_(inverse)] { sum.add_(part); });
    }
    if (bias_.gradient.defined()) {
      tape.defer([sum = bias_.gradient, gradient] { ops::add_rows(sum, gradient); });
    }
  });
  return result;
}

}  // namespace actorpp::nn
