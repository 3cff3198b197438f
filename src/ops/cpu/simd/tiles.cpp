#include "ops/cpu/simd/tiles.hpp"

#include "ops/cpu/simd/shuffles.hpp"

namespace actorpp::ops::cpu::ACTORPP_INSTRUCTION_SET {
namespace {

/// As many rows as leave registers for one row of `b` and one element of `a`.
constexpr int tallest_tile(int vectors) { return vectors == panel_vectors ? 6 : 8; }

/// Shares a region's cache lines out among the tiles of a panel.
struct Fetcher {
  Fetcher(const Region& region, int64_t tiles)
      : line(region.start.data),
        row_lines(divide_up(region.columns, cache_line_floats)),
        gap(region.start.stride - row_lines * cache_line_floats),
        left_in_row(row_lines),
        left(region.rows * row_lines),
        lines_a_tile(left > 0 ? divide_up(left, tiles) : 0) {}

  [[gnu::always_inline]] void fetch_line() {
    __builtin_prefetch(line, 0, 2);
    const bool ends_row = --left_in_row == 0;
    line += cache_line_floats + (ends_row ? gap : 0);
    left_in_row = ends_row ? row_lines : left_in_row;
  }

  const float* line;
  int64_t row_lines;
  int64_t gap;
  int64_t left_in_row;
  int64_t left;
  int64_t lines_a_tile;
};

template <int Height, int Vectors>
[[gnu::always_inline]] inline void multiply_tile(const Product& panel, int64_t first_row,
                                                 Fetcher* upcoming) {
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

  float* out = panel.out.data + first_row * panel.out.stride;
  int64_t steps_left = panel.depth;
  if (upcoming != nullptr) {
    // One line a step: a burst would fill the queue of cache misses and stall the arithmetic.
    constexpr int out_lines = divide_up(Vectors * lanes, cache_line_floats);
    if (steps_left >= Height * out_lines) {
      const float* row = out;
      for (int left = Height; left > 0; --left, row += panel.out.stride) {
#pragma GCC unroll 4
        for (int line = 0; line < out_lines; ++line) {
          __builtin_prefetch(row + line * cache_line_floats, 0, 2);
          step();
        }
      }
      steps_left -= Height * out_lines;
    }
    int64_t lines = smaller(smaller(upcoming->lines_a_tile, upcoming->left), steps_left);
    upcoming->left -= lines;
    steps_left -= lines;
    for (; lines > 0; --lines) {
      upcoming->fetch_line();
      step();
    }
  }
#pragma GCC unroll 4
  for (; steps_left > 0; --steps_left) step();

  const auto finish = [&](int used) __attribute__((always_inline)) {
    if (panel.addend.data != nullptr) {
      const int64_t stride = panel.addend.stride;
      const float* addend = panel.addend.data + first_row * stride;
#pragma GCC unroll 8
      for (int row = 0; row < Height; ++row, addend += stride) {
#pragma GCC unroll 4
        for (int vector = 0; vector < Vectors; ++vector)
          sums[row][vector] += load(addend + vector * lanes, vector == Vectors - 1 ? used : lanes);
      }
    }
    const int64_t stride = panel.out.stride;
#pragma GCC unroll 8
    for (int row = 0; row < Height; ++row, out += stride) {
#pragma GCC unroll 4
      for (int vector = 0; vector < Vectors; ++vector)
        store(out + vector * lanes, sums[row][vector], vector == Vectors - 1 ? used : lanes);
    }
  };
  const int last_lanes = static_cast<int>(panel.columns) - (Vectors - 1) * lanes;
  if (last_lanes == lanes) {
    finish(lanes);  // compiles without the edge's branches
  } else {
    finish(last_lanes);
  }
}

/// `count` tiles, one below the other. One call serves them all, as a tile may be brief.
template <int Height, int Vectors>
[[gnu::noinline]] void multiply_column(const Product& panel, int64_t first_row, int64_t count,
                                       Fetcher* upcoming) {
  for (; count > 0; --count, first_row += Height)
    multiply_tile<Height, Vectors>(panel, first_row, upcoming);
}

template <int Vectors, int Height = tallest_tile(Vectors)>
void multiply_tile_of_height(int64_t height, const Product& panel, int64_t first_row,
                             Fetcher* upcoming) {
  if constexpr (Height > 1) {
    if (height < Height) {
      return multiply_tile_of_height<Vectors, Height - 1>(height, panel, first_row, upcoming);
    }
  }
  multiply_column<Height, Vectors>(panel, first_row, 1, upcoming);
}

template <int Vectors = panel_vectors>
void multiply_panel(const Product& panel, const Region* upcoming) {
  if constexpr (Vectors > 1) {
    if (panel.columns <= (Vectors - 1) * lanes) return multiply_panel<Vectors - 1>(panel, upcoming);
  }
  constexpr int tallest = tallest_tile(Vectors);
  const int64_t tiles = divide_up(panel.rows, tallest);
  Fetcher lines(upcoming != nullptr ? *upcoming : Region{}, tiles);
  Fetcher* fetcher = upcoming != nullptr ? &lines : nullptr;
  // The last two tiles split their rows evenly, since a very low tile is slow.
  const int64_t whole = panel.rows % tallest == 0 ? tiles : larger<int64_t>(tiles - 2, 0);
  if (whole > 0) multiply_column<tallest, Vectors>(panel, 0, whole, fetcher);
  for (int64_t row = whole * tallest; row < panel.rows;) {
    const int64_t left = panel.rows - row;
    const int64_t height = left <= tallest ? left : divide_up(left, 2);
    multiply_tile_of_height<Vectors>(height, panel, row, fetcher);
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
