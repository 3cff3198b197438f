#include <ATen/ops/addmm.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/silu_backward.h>
#include <ATen/ops/threshold_backward.h>

#include "ops/reference/reference.hpp"

namespace actorpp::ops::reference {
namespace {

const char* gelu_approximation(Activation function) {
  return function == Activation::GeluTanh ? "tanh" : "none";
}

at::Tensor apply(Activation function, const at::Tensor& x) {
  if (function == Activation::Silu) return at::silu(x);
  if (function == Activation::Relu) return x.relu();
  return at::gelu(x, gelu_approximation(function));
}

at::Tensor apply_backward(Activation function, const at::Tensor& gradient, const at::Tensor& x) {
  if (function == Activation::Silu) return at::silu_backward(gradient, x);
  if (function == Activation::Relu) return at::threshold_backward(gradient, x, 0);
  return at::gelu_backward(gradient, x, gelu_approximation(function));
}

at::Tensor row_mean(const at::Tensor& x) { return x.mean(-1, /*keepdim=*/true); }

}  // namespace

void matmul_into(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b,
                 const at::Tensor& addend) {
  at::Tensor result = out;
  if (out.scalar_type() != a.scalar_type()) {
    at::addmm_out(result, addend, a, b, out.scalar_type());
  } else if (!addend.defined()) {
    at::mm_out(result, a, b);
  } else if (addend.is_alias_of(out) && addend.data_ptr() == out.data_ptr()) {
    result.addmm_(a, b);
  } else {
    at::addmm_out(result, addend, a, b);
  }
}

Normalized norm(NormKind kind, const at::Tensor& x, const at::Tensor& weight,
                const at::Tensor& bias, double epsilon) {
  const at::Tensor wide = x.to(wide_type(x));
  const at::Tensor mean = kind == NormKind::Layer ? row_mean(wide) : wide.new_zeros({x.size(0), 1});
  const at::Tensor centered = wide.sub(mean);
  const at::Tensor factor = row_mean(centered.square()).add(epsilon).rsqrt();
  const at::Tensor output = centered.mul(factor).mul(weight);
  return {(bias.defined() ? output.add(bias) : output).to(x.scalar_type()),
          at::cat({mean, factor}, 1)};
}

Normalized add_norm(NormKind kind, const at::Tensor& x, const at::Tensor& residual,
                    const at::Tensor& weight, const at::Tensor& bias, double epsilon) {
  const at::Tensor sum = residual.defined() ? x.add(residual) : x;
  Normalized result = reference::norm(kind, sum, weight, bias, epsilon);
  if (residual.defined()) result.sum = sum;
  return result;
}

NormGradients norm_backward(NormKind kind, const at::Tensor& gradient, const at::Tensor& x,
                            const at::Tensor& weight, const at::Tensor& statistics,
                            const at::Tensor& addend) {
  const at::Tensor factor = statistics.narrow(1, 1, 1);
  const at::Tensor normalized = x.sub(statistics.narrow(1, 0, 1)).mul(factor);
  const at::Tensor weighted = gradient.to(wide_type(x)).mul(weight);
  NormGradients result{.input = weighted.sub(normalized.mul(row_mean(weighted.mul(normalized)))),
                       .weight = gradient.mul(normalized).sum(0)};
  if (kind == NormKind::Layer) {
    result.input.sub_(row_mean(weighted));
    result.bias = gradient.sum(0, /*keepdim=*/false, wide_type(x));
  }
  result.input.mul_(factor);
  if (addend.defined()) result.input.add_(addend);
  result.input = result.input.to(x.scalar_type());
  return result;
}

void add_rows(const at::Tensor& sum, const at::Tensor& rows) {
  sum.add_(rows.dim() == 1 ? rows : rows.sum(0, /*keepdim=*/false, sum.scalar_type()));
}

void rotate(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin, bool inverse) {
  const int64_t half = x.size(2) / 2;
  const at::Tensor left = x.narrow(2, 0, half);
  const at::Tensor right = x.narrow(2, half, half);
  const at::Tensor head_cos = cos.unsqueeze(1);
  const at::Tensor head_sin = (inverse ? sin.neg() : sin).unsqueeze(1);
  const at::Tensor new_left = left.mul(head_cos).sub(right.mul(head_sin));
  right.copy_(right.mul(head_cos).add_(left.mul(head_sin)));
  left.copy_(new_left);
}

void copy_gradients(const AttentionOperands& from, const AttentionOperands& to,
                    const at::Tensor& cos, const at::Tensor& sin) {
  to.query.copy_(from.query);
  to.key.copy_(from.key);
  to.value.copy_(from.value);
  if (!cos.defined()) return;
  for (const at::Tensor& x : {to.query, to.key}) reference::rotate(x, cos, sin, /*inverse=*/true);
}

at::Tensor activate(Activation function, bool gated, const at::Tensor& x) {
  if (!gated) return apply(function, x);
  const int64_t half = x.size(1) / 2;
  return apply(function, x.narrow(1, 0, half)).mul(x.narrow(1, half, half));
}

at::Tensor activate_backward(Activation function, bool gated, const at::Tensor& gradient,
                             const at::Tensor& x) {
  if (!gated) return apply_backward(function, gradient, x);
  const int64_t half = x.size(1) / 2;
  const at::Tensor gate = x.narrow(1, 0, half);
  return at::cat({apply_backward(function, gradient.mul(x.narrow(1, half, half)), gate),
                  gradient.mul(apply(function, gate))},
                 1);
}

at::Tensor cross_entropy(const at::Tensor& logits, const at::Tensor& targets, double scale) {
  const at::Tensor columns = targets.unsqueeze(1);
  const at::Tensor log_probabilities = logits.log_softmax(1, wide_type(logits));
  const at::Tensor scored = log_probabilities.gather(1, columns);
  logits.copy_(log_probabilities.exp_().scatter_(1, columns, scored.expm1()).mul_(scale));
  return scored.neg().sum(at::kDouble);
}

at::Tensor log_sum_exp(const at::Tensor& logits) {
  return logits.to(wide_type(logits)).logsumexp(1).to(at::kDouble);
}

void exponentiate(const at::Tensor& logits, const at::Tensor& shifts, double scale) {
  logits.copy_(logits.sub(shifts.to(wide_type(logits)).unsqueeze(1)).exp_().mul_(scale));
}

}  // namespace actorpp::ops::reference
