#pragma once

#include "ops/cuda/padded_rows.hpp"
#include "ops/ops.hpp"

// The ways to call LibTorch's attention operators. cuda/attention.cpp picks one, and gives it what
// all assume: no empty sequence, a width that is a multiple of 8, aligned operands, and for the
// memory-efficient operator as many key heads as heads. Outputs are [rows, heads, width].
namespace actorpp::ops::cuda {

/// The backward's arguments beside the operands.
struct AttentionResults {
  at::Tensor output;
  at::Tensor statistics;
  at::Tensor output_gradient;
  bool wants_bias_gradient = false;
};

/// Packed sequences, with no bias and no dropout.
Attended flash_attention(const AttentionOperands& operands, const AttentionShape& shape);
AttentionOperands flash_attention_backward(const AttentionOperands& operands,
                                           const AttentionShape& shape,
                                           const AttentionResults& results);
Attended efficient_attention(const AttentionOperands& operands, const AttentionShape& shape);
AttentionOperands efficient_attention_backward(const AttentionOperands& operands,
                                               const AttentionShape& shape,
                                               const AttentionResults& results);

/// The memory-efficient operator on padded blocks, with the bias and dropout as an additive mask.
Attended masked_attention(const AttentionOperands& operands, const AttentionShape& shape,
                          int64_t block_scores);
AttentionOperands masked_attention_backward(const AttentionOperands& operands,
                                            const AttentionShape& shape,
                                            const AttentionResults& results, int64_t block_scores);

/// The memory-efficient operator has statistics [sequences, heads, a multiple of 32 queries], and
/// its backward relies on infinity in the padding.
at::Tensor unpad_statistics(const at::Tensor& padded, std::span<const int64_t> lengths);
at::Tensor pad_statistics(const at::Tensor& packed, std::span<const int64_t> lengths);

}  // namespace actorpp::ops::cuda
