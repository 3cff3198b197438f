#pragma once

#include "ops/ops.hpp"
#include "spec/gpu_blocks.hpp"

// ops.hpp through ATen's fused CUDA operations. They are reached by ATen's dispatcher, so nothing
// here links CUDA. Shapes have been checked, and nothing waits for the device.
namespace actorpp::ops::cuda {

/// The statistics are the reference's.
Normalized norm(NormKind kind, const at::Tensor& x, const at::Tensor& weight,
                const at::Tensor& bias, double epsilon);
NormGradients norm_backward(NormKind kind, const at::Tensor& gradient, const at::Tensor& x,
                            const at::Tensor& weight, const at::Tensor& statistics,
                            const at::Tensor& addend);

/// The reference in blocks of rows, so that its fp32 copies of the logits stay small.
at::Tensor cross_entropy(const at::Tensor& logits, const at::Tensor& targets, double scale,
                         int64_t block_logits = loss_block_logits);
at::Tensor log_sum_exp(const at::Tensor& logits, int64_t block_logits = loss_block_logits);
void exponentiate(const at::Tensor& logits, const at::Tensor& shifts, double scale,
                  int64_t block_logits = loss_block_logits);

void adamw(const at::Tensor& weight, const at::Tensor& gradient, const at::Tensor& average,
           const at::Tensor& square_average, const UpdateRule& rule, const AdamRule& adam);
/// Sums in fp32, as clip_grad_norm_ does.
at::Tensor sum_of_squares(const at::Tensor& flat);

}  // namespace actorpp::ops::cuda
