#pragma once

#include "ops/ops.hpp"

// ops.hpp in plain ATen, for any device and any floating type.
namespace actorpp::ops::reference {

/// The type for sums and statistics over `x`.
inline at::ScalarType wide_type(const at::Tensor& x) {
  return at::promoteTypes(x.scalar_type(), at::kFloat);
}

void matmul_into(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b,
                 const at::Tensor& addend);

/// The statistics are [tokens, 2]: the mean that was subtracted, and the factor applied after.
Normalized norm(NormKind kind, const at::Tensor& x, const at::Tensor& weight,
                const at::Tensor& bias, double epsilon);
NormGradients norm_backward(NormKind kind, const at::Tensor& gradient, const at::Tensor& x,
                            const at::Tensor& weight, const at::Tensor& statistics,
                            const at::Tensor& addend);
void rotate(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin, bool inverse);
at::Tensor activate(Activation function, bool gated, const at::Tensor& x);
at::Tensor activate_backward(Activation function, bool gated, const at::Tensor& gradient,
                             const at::Tensor& x);
at::Tensor cross_entropy(const at::Tensor& logits, const at::Tensor& targets, double scale);
at::Tensor log_sum_exp(const at::Tensor& logits);
void exponentiate(const at::Tensor& logits, const at::Tensor& shifts, double scale);

void fill_normal(const at::Tensor& out, uint64_t key, double deviation);
void fill_uniform(const at::Tensor& out, uint64_t key, double bound);
/// [rows, columns] for the int64 `rows`: 0 where an element is dropped, else 1 / (1 - probability).
at::Tensor dropout_factors(const at::Tensor& rows, int64_t columns, uint64_t key,
                           double probability, at::ScalarType type);
at::Tensor dropout(const at::Tensor& x, std::span<const int64_t> lengths, const Dropout& dropout);

Attended attention(const AttentionOperands& operands, const AttentionShape& shape);
void attention_backward(const at::Tensor& gradient, const AttentionOperands& operands,
                        const Attended& attended, const AttentionShape& shape,
                        const AttentionOperands& gradients);

void adamw(const at::Tensor& weight, const at::Tensor& gradient, const at::Tensor& average,
           const at::Tensor& square_average, const UpdateRule& rule, const AdamRule& adam);
void sgd(const at::Tensor& weight, const at::Tensor& gradient, const at::Tensor& velocity,
         const UpdateRule& rule, double momentum);
at::Tensor sum_of_squares(const at::Tensor& flat);

}  // namespace actorpp::ops::reference
