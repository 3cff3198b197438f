#pragma once

#include "ops/ops.hpp"
#include "spec/gpu_blocks.hpp"

// Attention through LibTorch's flash and memory-efficient operators, which never hold the scores.
namespace actorpp::ops::cuda {

/// Whether LibTorch has such an operator for a GPU of that compute capability.
bool has_fused_attention(int capability);
bool takes_attention(const AttentionOperands& operands);

/// With a bias or dropout the operator reads a mask as large as the scores, so it is given at most
/// `block_scores` of them at a time.
Attended attention(const AttentionOperands& operands, const AttentionShape& shape,
                   int64_t block_scores = attention_block_scores);
void attention_backward(const at::Tensor& gradient, const AttentionOperands& operands,
                        const Attended& attended, const AttentionShape& shape,
                        const AttentionOperands& gradients,
                        int64_t block_scores = attention_block_scores);

}  // namespace actorpp::ops::cuda
