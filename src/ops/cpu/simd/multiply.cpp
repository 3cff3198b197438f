#include "ops/cpu/simd/entries.hpp"
#include "ops/cpu/simd/shuffles.hpp"
#include "ops/cpu/simd/tiles.hpp"

// A training step multiplies few tokens by large weights, so each weight comes from main memory and
// is used briefly. Here `b` is packed one panel at a time, just before its use, while the
// arithmetic on the panel before it hides the fetch. An element's sum runs in an order that only
// the depth decides.
namespace actorpp::ops::cpu::ACTORPP_INSTRUCTION_SET {
namespace {

/// An operand that spans no more than this gains nothing from being packed or fetched ahead.
constexpr int64_t small_floats = 16 * 1024;

/// This many rows make at most two tiles.
constexpr int64_t few_rows = 12;

/// The size that cuts `count` into equal parts of at most `limit`, a multiple of `unit`.
int64_t even_part(int64_t count, int64_t limit, int64_t unit) {
  return count <= limit ? count : round_up(divide_up(count, divide_up(count, limit)), unit);
}

/// A part of a matrix as it lies in memory.
Region region_of(Matrix matrix, int64_t row, int64_t column, int64_t rows, int64_t columns) {
  const float* start = matrix.data + row * matrix.row_stride + column * matrix.column_stride;
  if (matrix.column_stride == 1) return {{start, matrix.row_stride}, rows, columns};
  return {{start, matrix.column_stride}, columns, rows};
}

bool is_small(const Region& region) { return region.rows * region.start.stride <= small_floats; }

/// Packing `a` pays only if it is read many times, once for each panel of a product wider than
/// this.
int64_t widest_in_place(Matrix a, int64_t depth) {
  if (a.column_stride != 1) return panel_columns;
  // Rows whose stride holds a large power of two fall into few of the cache's sets.
  const bool crowds_sets = (a.row_stride & -a.row_stride) > depth;
  constexpr int64_t narrow_product = 256;
  return crowds_sets ? 2 * panel_columns : narrow_product;
}

Matrix in_place(Matrix matrix, const Region& region) {
  return {region.start.data, matrix.row_stride, matrix.column_stride};
}

Matrix packed(Matrix matrix, const Region& region, Rows to) {
  if (matrix.column_stride == 1) {
    pack(to, region.start, region.rows, region.columns);
  } else {
    pack_transposed(to, region.start, region.rows, region.columns);
  }
  return {to.data, to.stride, 1};
}

/// Adds the depth from `first` on to the rows from `row` on, across all columns.
void multiply_block(const Product& whole, int64_t row, int64_t rows, int64_t first, int64_t depth,
                    float* scratch) {
  Product panel{.rows = rows, .depth = depth};
  const Region a_block = region_of(whole.a, row, first, rows, depth);
  // An odd number of cache lines keeps the rows in different cache sets.
  const int64_t a_stride = (divide_up(depth, cache_line_floats) | 1) * cache_line_floats;
  panel.a = is_small(a_block) || whole.columns <= widest_in_place(whole.a, depth)
                ? in_place(whole.a, a_block)
                : packed(whole.a, a_block, {scratch + packed_b_floats, a_stride});

  const bool small_b = whole.depth * whole.columns <= small_floats;
  const bool fetch_ahead = !small_b || whole.rows * whole.columns > small_floats;
  for (int64_t column = 0; column < whole.columns; column += panel_columns) {
    panel.columns = smaller(panel_columns, whole.columns - column);
    panel.out = {whole.out.data + row * whole.out.stride + column, whole.out.stride};
    if (first > 0) {
      panel.addend = {panel.out.data, panel.out.stride};
    } else if (whole.addend.data != nullptr) {
      panel.addend = {whole.addend.data + row * whole.addend.stride + column, whole.addend.stride};
    }

    const Region b_panel = region_of(whole.b, first, column, depth, panel.columns);
    panel.b = whole.b.column_stride == 1 && panel.columns % lanes == 0 &&
                      (is_small(b_panel) || rows <= few_rows)
                  ? in_place(whole.b, b_panel)
                  : packed(whole.b, b_panel, {scratch, panel_columns});

    const bool last = column + panel_columns >= whole.columns;
    const int64_t next_column = last ? 0 : column + panel_columns;
    const int64_t next_first = last ? first + depth : first;
    Region upcoming{};
    if (next_first < whole.depth) {
      upcoming =
          region_of(whole.b, next_first, next_column, smaller(depth, whole.depth - next_first),
                    smaller(panel_columns, whole.columns - next_column));
    }
    multiply_tiles(panel, fetch_ahead ? &upcoming : nullptr);
  }
}

template <int Columns>
void dot_columns(const Product& product, int64_t row, int64_t first_column) {
  const float* a = product.a.data + row * product.a.row_stride;
  const float* b = product.b.data + first_column * product.b.column_stride;
  Floats sums[Columns] = {};
  each_vector(product.depth, [&](int64_t at, int count) {
#pragma GCC unroll 4
    for (int column = 0; column < Columns; ++column) {
      const float* from = b + column * product.b.column_stride + at;
      // Columns are too short for the hardware's own prefetching to get ahead.
      __builtin_prefetch(from + Columns * product.b.column_stride);
      sums[column] += load(a + at, count) * load(from, count);
    }
  });
  for (int column = 0; column < Columns; ++column) {
    const int64_t at = first_column + column;
    const ConstRows addend = product.addend;
    product.out.data[row * product.out.stride + at] =
        sum_of(sums[column]) + (addend.data != nullptr ? addend.data[row * addend.stride + at] : 0);
  }
}

}  // namespace

void multiply(const Product& product, float* scratch) {
  const int64_t rows = even_part(product.rows, block_rows, 48);
  const int64_t depth = even_part(product.depth, block_depth, cache_line_floats);
  for (int64_t row = 0; row < product.rows; row += rows) {
    for (int64_t first = 0; first < product.depth; first += depth) {
      multiply_block(product, row, smaller(rows, product.rows - row), first,
                     smaller(depth, product.depth - first), scratch);
    }
  }
}

void dot_products(const Product& product) {
  constexpr int together = 4;
  int64_t column = 0;
  for (; column + together <= product.columns; column += together) {
    for (int64_t row = 0; row < product.rows; ++row) dot_columns<together>(product, row, column);
  }
  for (; column < product.columns; ++column) {
    for (int64_t row = 0; row < product.rows; ++row) dot_columns<1>(product, row, column);
  }
}

}  // namespace actorpp::ops::cpu::ACTORPP_INSTRUCTION_SET
