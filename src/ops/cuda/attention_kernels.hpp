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
};

/// Packed sequences.
Attended flash_attention(const AttentionOperands& operands, const AttentionShape& shape);
AttentionOperands flash_attention_backward(const AttentionOperands& operands,
                                           const AttentionShape& shape,
                                           const AttentionResults& results);
Attended efficient_attention(const AttentionOperands& operands, const AttentionShape& shape);
AttentionOperands efficient_attention_backward(const AttentionOperands& operands,
                                               const AttentionShape& shape,
                                               const AttentionResults& results);

/// Sequences of one length. If it is causal, there are as many queries as keys.
Attended cudnn_attention(const AttentionOperands& operands, const AttentionShape& shape);
AttentionOperands cudnn_attention_backward(const AttentionOperands& operands,
                                           const AttentionShape& shape,
                                           const AttentionResults& results);

}  // namespace actorpp::ops::cuda
