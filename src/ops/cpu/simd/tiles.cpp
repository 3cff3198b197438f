#include "ops/cpu/simd/tiles.hpp"

#include "ops/cpu/simd/shuffles.hpp"

namespace actorpp::ops::cpu::ACTORPP_INSTRUCTION_SET {
namespace {

/// As many rows as leave registers for one row of `b` and one element of `a`.
constexpr int tallest_tile(int vectors) { return vectors == panel_vectors ? 6 : 8; }

template <int Height, int Vectors>
[[gnu::noinline]] void multiply_tile(const Product& panel, int64_t first_row,
                                     const Region* upcoming) {
  const int64_t a_row_stride = panel.a.row_stride;
  const int64_t a_step = panel.a.column_stride;
  const int64_t b_step = panel.b.row_stride;
  const float* a = panel.a.data + first_row * a_row_stride;
  const float* b = panel.b.data;

  Floats sums[Height][Vectors];
#pragma GCC unroll 32
  for (int index = 0; index < Height * Vectors; ++index)
    sums[index / Vectors][index % Vectors] = Floats{};
  const auto step = [&]() __attribute__((always_inline)) {
    Floats b_row[Vectors];
#pragma GCC unroll 4
    for (int vector = 0; vector < Vectors; ++vector) b_row[vector] = load(b + vector * lanes);
#pragma GCC unroll 8
    for (int row = 0; row < Height; ++row) {
      const Floats a_element = broadcast(a[row * a_row_stride]);
#pragma GCC unroll 4
      for (int vector = 0; vector < Vectors; ++vector)
        sums[row][vector] += a_element * b_row[vector];
    }
    a += a_step;
    b += b_step;
  };

  int64_t steps_left = panel.depth;
  if (upcoming != nullptr) {
    // One line a step: a burst would fill the queue of cache misses and stall the arithmetic.
    const Region regions[] = {
        {{panel.out.data + first_row * panel.out.stride, panel.out.stride}, Height, panel.columns},
        *upcoming};
    for (const Region& region : regions) {
      const int64_t lines = divide_up(region.columns, cache_line_floats);
      for (int64_t row = 0; row < region.rows && lines <= steps_left; ++row) {
        const float* line = region.start.data + row * region.start.stride;
        for (int64_t left = lines; left > 0; --left, line += cache_line_floats) {
          __builtin_prefetch(line, 0, 2);
          step();
        }
        steps_left -= lines;
      }
    }
  }
  for (; steps_left > 0; --steps_left) step();

  const int last_lanes = static_cast<int>(panel.columns) - (Vectors - 1) * lanes;
  const Rows out = panel.out;
  const ConstRows addend = panel.addend;
#pragma GCC unroll 32
  for (int index = 0; index < Height * Vectors; ++index) {
    const int64_t row = first_row + index / Vectors;
    const int vector = index % Vectors;
    const int count = vector == Vectors - 1 ? last_lanes : lanes;
    Floats sum = sums[index / Vectors][vector];
    if (addend.data != nullptr)
      sum += load(addend.data + row * addend.stride + vector * lanes, count);
    store(out.data + row * out.stride + vector * lanes, sum, count);
  }
}

template <int Vectors, int Height = tallest_tile(Vectors)>
void multiply_tile_of_height(int64_t height, const Product& panel, int64_t first_row,
                             const Region* upcoming) {
  if constexpr (Height > 1) {
    if (height < Height) {
      return multiply_tile_of_height<Vectors, Height - 1>(height, panel, first_row, upcoming);
    }
  }
  multiply_tile<Height, Vectors>(panel, first_row, upcoming);
}

template <int Vectors = panel_vectors>
void multiply_panel(const Product& panel, const Region* upcoming) {
  if constexpr (Vectors > 1) {
    if (panel.columns <= (Vectors - 1) * lanes) return multiply_panel<Vectors - 1>(panel, upcoming);
  }
  constexpr int64_t tallest = tallest_tile(Vectors);
  Region share = upcoming != nullptr ? *upcoming : Region{};
  int64_t unfetched = share.rows;
  const int64_t rows_a_share =
      unfetched > 0 ? divide_up(unfetched, divide_up(panel.rows, tallest)) : 0;
  for (int64_t row = 0; row < panel.rows;) {
    // The last two tiles split their rows evenly, since a very low tile is slow.
    const int64_t left = panel.rows - row;
    const int64_t height = left <= tallest ? left : smaller(tallest, divide_up(left, 2));
    share.rows = smaller(rows_a_share, unfetched);
    multiply_tile_of_height<Vectors>(height, panel, row, upcoming != nullptr ? &share : nullptr);
    share.start.data += share.rows * share.start.stride;
    unfetched -= share.rows;
    row += height;
  }
}

[[gnu::always_inline]] inline void transpose_square(Rows to, ConstRows from, int rows,
                                                    int columns) {
  Floats square[lanes];
#pragma GCC unroll 16
  for (int row = 0; row < lanes; ++row) {
    square[row] = row < rows ? load(from.data + row * from.stride, columns) : Floats{};
  }
  transpose(square, AllLanes{});
#pragma GCC unroll 16
  for (int column = 0; column < lanes; ++column) {
    if (column < columns) store(to.data + column * to.stride, square[column]);
  }
}

}  // namespace

void multiply_tiles(const Product& product, const Region* upcoming) {
  if (product.columns <= panel_columns) return multiply_panel(product, upcoming);
  for (int64_t column = 0; column < product.columns; column += panel_columns) {
    Product panel = product;
    panel.columns = smaller(panel_columns, product.columns - column);
    panel.out.data += column;
    panel.b.data += column;
    if (panel.addend.data != nullptr) panel.addend.data += column;
    multiply_panel(panel, upcoming);
  }
}

void pack(Rows to, ConstRows from, int64_t rows, int64_t columns, float scale) {
  for (int64_t row = 0; row < rows; ++row, to.data += to.stride, from.data += from.stride) {
    each_vector(columns, [=](int64_t at, int count) {
      store(to.data + at, load(from.data + at, count) * scale);
    });
  }
}

void pack_transposed(Rows to, ConstRows from, int64_t from_rows, int64_t from_columns) {
  for (int64_t row = 0; row < from_rows; row += lanes) {
    for (int64_t column = 0; column < from_columns; column += lanes) {
      const Rows target{to.data + column * to.stride + row, to.stride};
      const ConstRows source{from.data + row * from.stride + column, from.stride};
      const auto rows = static_cast<int>(smaller<int64_t>(lanes, from_rows - row));
      const auto columns = static_cast<int>(smaller<int64_t>(lanes, from_columns - column));
      if (rows == lanes && columns == lanes) {
        transpose_square(target, source, lanes, lanes);  // compiles without the edge's branches
      } else {
        transpose_square(target, source, rows, columns);
      }
    }
  }
}

}  // namespace actorpp::ops::cpu::ACTORPP_INSTRUCTION_SET
