#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "nn/pass.hpp"
#include "ops/indices.hpp"
#include "spec/components/components.hpp"

// Differentiable functions with no state of their own.
namespace actorpp::nn {

Variable add(Pass& pass, const Variable& left, const Variable& right);
/// Likewise, where a kernel has computed the `sum` already.
Variable record_sum(Pass& pass, const Variable& left, const Variable& right, at::Tensor sum);
/// `y`, as a function of x alone. `backward` takes y's gradient to x's.
Variable record_function(Pass& pass, const Variable& x, at::Tensor y,
                         std::function<at::Tensor(const at::Tensor&)> backward);

/// x with a slot, in which its gradient ends if it had none.
Variable require_gradient(Pass& pass, Variable x);
Variable scale(Pass& pass, const Variable& x, double factor);
Variable transpose(Pass& pass, const Variable& x);
/// A dense matrix of `width` columns with the elements of x.
Variable reshape(Pass& pass, const Variable& x, int64_t width);
Variable dropout(Pass& pass, const Variable& x, double probability);
ops::Activation activation_of(Nonlinearity nonlinearity);
/// The result takes `first_column` from x, as it stands, even if `gated`.
Variable activate(Pass& pass, const Variable& x, ops::Activation function, bool gated);

/// x * sigmoid(gate), where the gate is shaped like x or has one column.
Variable sigmoid_gate(Pass& pass, const Variable& x, const Variable& gate);

/// cap * tanh(x / cap)
Variable soft_cap(Pass& pass, const Variable& x, double cap);

/// The rows or columns of x in another `order`, which names each once.
Variable reorder(Pass& pass, const Variable& x, int dimension, std::span<const int64_t> order);

/// The rows of x at the rising `indices`, which then stand for `rows`.
Variable select_rows(Pass& pass, const Variable& x, std::span<const int64_t> indices, Rows rows);

/// The reverse: `count` rows, of which those at `indices` are x's and the others zero.
Variable place_rows(Pass& pass, const Variable& x, std::span<const int64_t> indices, int64_t count);
/// End to end along a dimension. The result has the first's `rows` and `first_column`.
Variable join(Pass& pass, const std::vector<Variable>& parts, int dimension);
/// Views of x's columns. The backward needs a gradient for each of them.
std::vector<Variable> split_columns(Pass& pass, const Variable& x, at::IntArrayRef widths);

/// The table's rows at `ids`. The padding row gets no gradient from here.
Variable look_up(Pass& pass, const Weight& table, std::span<const int64_t> ids,
                 std::optional<int64_t> padding_row = std::nullopt);

}  // namespace actorpp::nn
