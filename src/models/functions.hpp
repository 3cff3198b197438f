#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "models/pass.hpp"

// Differentiable functions with no state of their own.
namespace actorpp::models {

Variable add(Pass& pass, const Variable& left, const Variable& right);
Variable scale(Pass& pass, const Variable& x, double factor);
Variable transpose(Pass& pass, const Variable& x);
Variable dropout(Pass& pass, const Variable& x, double probability);
Variable activate(Pass& pass, const Variable& x, ops::Activation function, bool gated);

/// The distinct `rows` of x, of which each sample has `lengths`.
Variable select_rows(Pass& pass, const Variable& x, std::span<const int64_t> rows,
                     std::span<const int64_t> lengths);

/// The table's rows at `ids`. The padding row gets no gradient from here.
Variable look_up(Pass& pass, const Weight& table, std::span<const int64_t> ids,
                 std::optional<int64_t> padding_row = std::nullopt);

at::Tensor index_tensor(std::span<const int64_t> indices, at::Device device);

/// Each row's place within its sample, counted from `first`.
std::vector<int64_t> positions_of(std::span<const int64_t> lengths, int64_t first);

}  // namespace actorpp::models
