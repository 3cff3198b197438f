#include "ops/ops.hpp"

#include "ops/reference/reference.hpp"

namespace actorpp::ops {

void matmul_into(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b,
                 const at::Tensor& addend) {
  reference::matmul_into(out, a, b, addend);
}

at::Tensor matmul(const at::Tensor& a, const at::Tensor& b, const at::Tensor& addend) {
  at::Tensor out = a.new_empty({a.size(0), b.size(1)});
  matmul_into(out, a, b, addend);
  return out;
}

Normalized norm(NormKind kind, const at::Tensor& x, const at::Tensor& weight,
                const at::Tensor& bias, double epsilon) {
  return reference::norm(kind, x, weight, bias, epsilon);
}

NormGradients norm_backward(NormKind kind, const at::Tensor& gradient, const at::Tensor& x,
                            const at::Tensor& weight, const at::Tensor& statistics,
                            const at::Tensor& addend) {
  return reference::norm_backward(kind, gradient, x, weight, statistics, addend);
}

void rotate(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin, bool inverse) {
  reference::rotate(x, cos, sin, inverse);
}

at::Tensor activate(Activation function, bool gated, const at::Tensor& x) {
  return reference::activate(function, gated, x);
}

at::Tensor activate_backward(Activation function, bool gated, const at::Tensor& gradient,
                             const at::Tensor& x) {
  return reference::activate_backward(function, gated, gradient, x);
}

at::Tensor cross_entropy(const at::Tensor& logits, const at::Tensor& targets, double scale) {
  return reference::cross_entropy(logits, targets, scale);
}

void fill_normal(const at::Tensor& out, uint64_t key, double deviation) {
  reference::fill_normal(out, key, deviation);
}

void fill_uniform(const at::Tensor& out, uint64_t key, double bound) {
  reference::fill_uniform(out, key, bound);
}

at::Tensor dropout(const at::Tensor& x, std::span<const int64_t> lengths, const Dropout& dropout) {
  return dropout.probability == 0 ? x : reference::dropout(x, lengths, dropout);
}

Attended attention(const AttentionOperands& operands, const AttentionShape& shape) {
  return reference::attention(operands, shape);
}

void attention_backward(const at::Tensor& gradient, const AttentionOperands& operands,
                        const Attended& attended, const AttentionShape& shape,
                        const AttentionOperands& gradients) {
  reference::attention_backward(gradient, operands, attended, shape, gradients);
}

void adamw(const at::Tensor& weight, const at::Tensor& gradient, const at::Tensor& average,
           const at::Tensor& square_average, const UpdateRule& rule, const AdamRule& adam) {
  reference::adamw(weight, gradient, average, square_average, rule, adam);
}

void sgd(const at::Tensor& weight, const at::Tensor& gradient, const at::Tensor& velocity,
         const UpdateRule& rule, double momentum) {
  reference::sgd(weight, gradient, velocity, rule, momentum);
}

at::Tensor sum_of_squares(const at::Tensor& flat) { return reference::sum_of_squares(flat); }

}  // namespace actorpp::ops
