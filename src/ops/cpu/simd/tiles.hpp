#pragma once

#include "ops/cpu/kernels.hpp"
#include "ops/cpu/simd/vector.hpp"

// The parts that matrix products and attention are both built from.
namespace actorpp::ops::cpu::ACTORPP_INSTRUCTION_SET {

/// A tile is the part of a product that is summed in registers, and a panel is a column of tiles.
inline constexpr int panel_vectors = vector_registers / 8;
inline constexpr int64_t panel_columns = panel_vectors * lanes;

/// A block of `a` stays in the second-level cache while the panels of `b` pass it.
inline constexpr int64_t block_rows = 288;
inline constexpr int64_t block_depth = 384;
inline constexpr int64_t packed_a_floats = block_rows * (block_depth + cache_line_floats);
inline constexpr int64_t packed_b_floats = block_depth * panel_columns;

/// Memory to bring into the cache while computing.
struct Region {
  ConstRows start;
  int64_t rows;
  int64_t columns;
};

/// Multiplies operands where they lie. The rows of `b` must be contiguous, and readable up to a
/// whole vector. With an `upcoming` region, it fetches that and the output ahead of their use.
void multiply_tiles(const Product& product, const Region* upcoming = nullptr);

/// Both write whole vectors, padding with zeros the rows of `to`.
void pack(Rows to, ConstRows from, int64_t rows, int64_t columns, float scale = 1);
void pack_transposed(Rows to, ConstRows from, int64_t from_rows, int64_t from_columns);

}  // namespace actorpp::ops::cpu::ACTORPP_INSTRUCTION_SET
