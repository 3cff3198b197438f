#pragma once

#include <ATen/core/Tensor.h>

// The operations of a mixture of experts, under the rules of ops.hpp. Rows are sorted into groups,
// one for each expert, and `ends` is an int32 vector on their device with the row after each
// group's last. A group may be empty.
namespace actorpp::ops {

/// Each group of a [rows, depth] times its matrix of b [groups, depth, columns], which may be a
/// transposed view, plus `addend` [rows, columns] if that is defined.
at::Tensor grouped_matmul(const at::Tensor& a, const at::Tensor& b, const at::Tensor& ends,
                          const at::Tensor& addend);
/// Adds each group's a.T @ b to its matrix of the contiguous fp32 `sums`.
void add_grouped_products(const at::Tensor& sums, const at::Tensor& a, const at::Tensor& b,
                          const at::Tensor& ends);

/// For each token the sum of the `rows` at its `slots` [tokens, choices], which name each row once.
/// The fp32 `weights` are shaped like `slots`. They and `addend` may be undefined.
at::Tensor mix_rows(const at::Tensor& rows, const at::Tensor& slots, const at::Tensor& weights,
                    const at::Tensor& addend);
struct MixGradients {
  at::Tensor rows;
  at::Tensor weights;  // only if the rows are given
};
MixGradients mix_rows_backward(const at::Tensor& gradient, const at::Tensor& rows,
                               const at::Tensor& slots, const at::Tensor& weights);

}  // namespace actorpp::ops
