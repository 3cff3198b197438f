#pragma once

#include "ops/ops.hpp"

// Attention on a GPU. It takes one of LibTorch's operators where one fits, and else our own kernel.
namespace actorpp::ops::cuda {

decltype(ops::attention) attention;
/// The angles may be undefined.
void attention_backward(const at::Tensor& gradient, const AttentionOperands& operands,
                        const Attended& attended, const AttentionShape& shape,
                        const AttentionOperands& gradients, const at::Tensor& cos,
                        const at::Tensor& sin);

}  // namespace actorpp::ops::cuda
