#pragma once

#include "ops/ops.hpp"

// The CPU's dropout masks, bit for bit, in a few of ATen's int32 kernels for all sequences at once.
// The host hashes the rows and the columns, and the device only mixes each pair.
namespace actorpp::ops::cuda {

/// Appends the hashes of `count` rows from `first` on, or of the first `count` columns.
void hash_rows(std::vector<int32_t>& hashes, uint64_t key, int64_t first, int64_t count);
void hash_columns(std::vector<int32_t>& hashes, uint64_t key, int64_t count);

/// True where an element is kept. `pairs` has each element's row hash xor its column hash, and is
/// overwritten.
at::Tensor kept_elements(at::Tensor pairs, double probability);
/// What the kept elements are multiplied by.
inline double kept_scale(double probability) { return probability < 1 ? 1 / (1 - probability) : 0; }

at::Tensor dropout(const at::Tensor& x, std::span<const int64_t> lengths, const Dropout& dropout);

}  // namespace actorpp::ops::cuda
