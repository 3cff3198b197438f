#pragma once

#include "ops/ops.hpp"

// ops.hpp through ATen's fused CUDA operations. They are reached by ATen's dispatcher, so nothing
// here links CUDA. Shapes have been checked, and nothing waits for the device.
namespace actorpp::ops::cuda {

/// The statistics are the reference's.
Normalized norm(NormKind kind, const at::Tensor& x, const at::Tensor& weight,
                const at::Tensor& bias, double epsilon);
NormGradients norm_backward(NormKind kind, const at::Tensor& gradient, const at::Tensor& x,
                            const at::Tensor& weight, const at::Tensor& statistics,
                            const at::Tensor& addend);

/// Flash attention takes bf16 on a recent GPU, with no bias and no dropout: its own dropout would
/// depend on the layout.
bool takes_attention(const AttentionOperands& operands, const AttentionShape& shape);
Attended attention(const AttentionOperands& operands, const AttentionShape& shape);
void attention_backward(const at::Tensor& gradient, const AttentionOperands& operands,
                        const Attended& attended, const AttentionShape& shape,
                        const AttentionOperands& gradients);

void adamw(const at::Tensor& weight, const at::Tensor& gradient, const at::Tensor& average,
           const at::Tensor& square_average, const UpdateRule& rule, const AdamRule& adam);
/// Sums in fp32, as clip_grad_norm_ does.
at::Tensor sum_of_squares(const at::Tensor& flat);

}  // namespace actorpp::ops::cuda
