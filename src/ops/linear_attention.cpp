#include "ops/linear_attention.hpp"

#include <array>
#include <numeric>

#include "device/operator_scope.hpp"
#include "ops/cpu/halves.hpp"
#include "ops/cpu/tuned.hpp"
#include "ops/expect.hpp"
#include "ops/reference/reference.hpp"

namespace actorpp::ops {
namespace {

bool runs_on_cpu_kernels(const at::Tensor& x) {
  return x.is_cpu() && x.scalar_type() != at::kDouble;
}

at::Tensor in_fp32(const at::Tensor& x) {
  const at::Tensor widened = cpu::halves::widened(cpu::kernels(), x);
  return widened.stride(-1) == 1 ? widened : widened.contiguous();
}

DeltaOperands in_fp32(const DeltaOperands& x) {
  const auto side_by_side = [](const at::Tensor& heads) {
    const at::Tensor widened = in_fp32(heads);
    return widened.stride(1) == widened.size(2) ? widened : widened.contiguous();
  };
  return {in_fp32(x.query), in_fp32(x.key), side_by_side(x.value), in_fp32(x.log_decay),
          in_fp32(x.beta)};
}

void expect_tokens(const at::Tensor& x, std::span<const int64_t> lengths) {
  TORCH_CHECK(std::reduce(lengths.begin(), lengths.end()) == x.size(0), x.size(0),
              " rows do not fit sequences of ", at::IntArrayRef(lengths.data(), lengths.size()));
}

/// Returns the forward's FLOPs, token by token.
double check_delta(const DeltaOperands& x, std::span<const int64_t> lengths) {
  expect_dimensions("the query", x.query, 3);
  expect_tokens(x.query, lengths);
  expect("the key", x.key, x.query.sizes());
  expect("the value", x.value, {x.key.size(0), x.value.size(1), x.value.size(-1)});
  expect("the decay", x.log_decay, x.value.sizes().slice(0, 2));
  expect("beta", x.beta, x.log_decay.sizes());
  TORCH_CHECK(x.value.size(1) % std::max<int64_t>(x.key.size(1), 1) == 0, x.key.size(1),
              " key heads do not divide ", x.value.size(1), " value heads");
  return 6.0 * x.value.numel() * x.key.size(2);
}

}  // namespace

at::Tensor causal_convolution(const at::Tensor& x, const at::Tensor& weight,
                              std::span<const int64_t> lengths) {
  expect("the weight", weight, {x.size(1), weight.size(-1)});
  expect_tokens(x, lengths);
  if (x.numel() == 0) return x.new_empty(x.sizes());
  const OperatorScope scope("convolution", 0, x, x);
  if (!runs_on_cpu_kernels(x)) return reference::causal_convolution(x, weight, lengths);
  return cpu::causal_convolution(cpu::kernels(), in_fp32(x), in_fp32(weight), lengths).type_as(x);
}

ConvolutionGradients causal_convolution_backward(const at::Tensor& gradient, const at::Tensor& x,
                                                 const at::Tensor& weight,
                                                 std::span<const int64_t> lengths) {
  expect("the gradient", gradient, x.sizes());
  expect("the weight", weight, {x.size(1), weight.size(-1)});
  expect_tokens(x, lengths);
  if (x.numel() == 0) return {x.new_empty(x.sizes()), x.new_zeros(weight.sizes(), at::kFloat)};
  const OperatorScope scope("convolution backward", 0, x, x, x);
  if (!runs_on_cpu_kernels(x)) {
    return reference::causal_convolution_backward(gradient, x, weight, lengths);
  }
  const ConvolutionGradients of = cpu::causal_convolution_backward(
      cpu::kernels(), in_fp32(gradient), in_fp32(x), in_fp32(weight), lengths);
  return {of.input.type_as(x), of.weight};
}

at::Tensor gated_delta_rule(const DeltaOperands& operands, std::span<const int64_t> lengths,
                            const at::Tensor& state) {
  const double flops = check_delta(operands, lengths);
  const at::Tensor& value = operands.value;
  expect_if_defined("the state", state, {value.size(1), operands.key.size(2), value.size(2)});
  TORCH_CHECK(!state.defined() || lengths.size() == 1, "a state is for one sequence");
  if (value.numel() == 0) return value.new_empty({value.size(0), value.size(1) * value.size(2)});
  const OperatorScope scope("gated delta rule", flops, operands.query, operands.key, value, value);
  if (!runs_on_cpu_kernels(value)) return reference::gated_delta_rule(operands, lengths, state);
  return cpu::gated_delta_rule(cpu::kernels(), in_fp32(operands), lengths, state).type_as(value);
}

void gated_delta_rule_backward(const at::Tensor& gradient, const DeltaOperands& operands,
                               std::span<const int64_t> lengths, const DeltaOperands& gradients) {
  constexpr std::array parts = {&DeltaOperands::query, &DeltaOperands::key, &DeltaOperands::value,
                                &DeltaOperands::log_decay, &DeltaOperands::beta};
  const double flops = check_delta(operands, lengths);
  const at::Tensor& value = operands.value;
  expect("the gradient", gradient, {value.size(0), value.size(1) * value.size(2)});
  for (const auto part : parts) expect("a gradient", gradients.*part, (operands.*part).sizes());
  if (value.numel() == 0) return;
  const OperatorScope scope("gated delta rule backward", 2 * flops, 4 * operands.key.nbytes(),
                            3 * value.nbytes());
  if (!runs_on_cpu_kernels(value)) {
    return reference::gated_delta_rule_backward(gradient, operands, lengths, gradients);
  }
  const DeltaOperands found = in_fp32(gradients);
  cpu::gated_delta_rule_backward(cpu::kernels(), in_fp32(gradient), in_fp32(operands), lengths,
                                 found);
  for (const auto part : parts) {
    if (!(found.*part).is_same(gradients.*part)) (gradients.*part).copy_(found.*part);
  }
}

}  // namespace actorpp::ops
