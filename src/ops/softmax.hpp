#pragma once

#include <ATen/core/Tensor.h>

// A softmax in two halves, for logits [tokens, columns] that are a part of the vocabulary. The
// rules of ops.hpp hold.
namespace actorpp::ops {

/// [tokens] in float64. There is at least one column.
at::Tensor log_sum_exp(const at::Tensor& logits);

/// Overwrites each row with `scale` * exp(row - shift). shifts: [tokens] in float64, each at least
/// its row's largest.
void exponentiate(const at::Tensor& logits, const at::Tensor& shifts, double scale);

}  // namespace actorpp::ops
