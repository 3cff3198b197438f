#pragma once

#include "ops/cuda/kernels/reduce.cuh"
#include "ops/cuda/kernels/tiles.cuh"

// A mixture of experts' products, and its weighted sums. The groups' sizes are read here, so the
// host never waits for them.
namespace actorpp::ops::kernel {

__device__ __forceinline__ int group_end(const Matrix& ends, int group) {
  return group < 0 ? 0 : *address<int>(ends, 0, group);
}

__device__ __forceinline__ int tile_count(Index left) {
  return left < tile ? static_cast<int>(left) : tile;
}

/// A tile of a matrix, or of its transpose, as the left factor of `add_product`.
template <class T>
__device__ __forceinline__ Fragments left_factor(const T* first, Index row_stride,
                                                 Index column_stride, int rows, int columns) {
  Fragments x;
  Fragments::each([&](int n, int e) {
    const int row = Fragments::row(e);
    const int column = Fragments::column(n, e);
    const bool inside = row < rows && column < columns;
    x.values[n][e] = inside ? widened(first[row * row_stride + column * column_stride]) : 0;
  });
  return x;
}

/// Adds that tile of `rows`, in any type.
template <class T>
__device__ __forceinline__ void add_tile(Fragments& sum, const Rows<T>& rows, int first_column) {
  Fragments::each([&](int n, int e) {
    const int row = Fragments::row(e);
    const int column = first_column + Fragments::column(n, e);
    if (row >= rows.count || column >= rows.width) return;
    sum.values[n][e] += widened(rows.data[row * rows.stride + column]);
  });
}

template <class T>
__device__ __forceinline__ Rows<T> tile_rows(const Matrix& x, Index first, int count) {
  return {address<T>(x, first), x.stride, count, static_cast<int>(x.columns)};
}

template <class T>
__device__ __forceinline__ void run(const GroupedProduct& a) {
  __shared__ Tiles<T> tiles;
  int group = 0;
  int own = static_cast<int>(blockIdx.x);  // among the group's tiles
  for (; group < a.ends.columns; ++group) {
    const int count = (group_end(a.ends, group) - group_end(a.ends, group - 1) + tile - 1) / tile;
    if (own < count) break;
    own -= count;
  }
  if (group == a.ends.columns) return;
  const Index first = group_end(a.ends, group - 1) + static_cast<Index>(own) * tile;
  const int count = tile_count(group_end(a.ends, group) - first);
  const int column = static_cast<int>(blockIdx.y) * tile;

  Fragments sum = {};
  if (a.b_transposed) {
    sum = tiles.multiply_transposed(tile_rows<T>(a.a, first, count),
                                    tile_rows<T>(a.b, group * a.output.columns + column,
                                                 tile_count(a.output.columns - column)));
  } else {
    for (Index depth = 0; depth < a.a.columns; depth += tile) {
      const int deep = tile_count(a.a.columns - depth);
      tiles.add_product(sum, left_factor(address<T>(a.a, first, depth), a.a.stride, 1, count, deep),
                        count, tile_rows<T>(a.b, group * a.a.columns + depth, deep), column);
    }
  }
  if (a.addend.data != nullptr) add_tile(sum, tile_rows<T>(a.addend, first, count), column);
  store(tile_rows<T>(a.output, first, count), column, sum);
}

template <class T>
__device__ __forceinline__ void run(const GroupedOuterProduct& a) {
  __shared__ Tiles<T> tiles;
  const int group = static_cast<int>(blockIdx.z);
  const int begin = group_end(a.ends, group - 1);
  const int end = group_end(a.ends, group);
  if (begin == end) return;
  const Index row = static_cast<Index>(blockIdx.x) * tile;
  const int count = tile_count(a.a.columns - row);
  const int column = static_cast<int>(blockIdx.y) * tile;

  Fragments sum = {};
  for (Index first = begin; first < end; first += tile) {
    const int deep = tile_count(end - first);
    tiles.add_product(sum, left_factor(address<T>(a.a, first, row), 1, a.a.stride, count, deep),
                      count, tile_rows<T>(a.b, first, deep), column);
  }
  const Rows<float> total = tile_rows<float>(a.sums, group * a.a.columns + row, count);
  add_tile(sum, total, column);
  store(total, column, sum);
}

template <class T>
__device__ __forceinline__ void run(const MixRows& a) {
  const Index token = own_row();
  const Index column = own_packet() * packet;
  if (token >= a.output.rows || column >= a.output.columns) return;
  const Packet<T> addend =
      a.addend.data != nullptr ? load<T>(a.addend, token, column) : Packet<T>{};
  float sum[packet];
#pragma unroll
  for (int i = 0; i < packet; ++i) sum[i] = addend[i];
  for (Index choice = 0; choice < a.slots.columns; ++choice) {
    const float weight = a.weights.data != nullptr ? *address<float>(a.weights, token, choice) : 1;
    const Packet<T> row = load<T>(a.rows, *address<Index>(a.slots, token, choice), column);
#pragma unroll
    for (int i = 0; i < packet; ++i) sum[i] += weight * row[i];
  }
  store<T>(a.output, token, column, sum);
}

template <class T>
__device__ __forceinline__ void run(const MixRowsBackward& a) {
  const Index token = blockIdx.x;
  for (Index choice = 0; choice < a.slots.columns; ++choice) {
    const Index slot = *address<Index>(a.slots, token, choice);
    const float weight = *address<float>(a.weights, token, choice);
    float dot = 0;
    for (Index column = static_cast<Index>(threadIdx.x) * packet; column < a.gradient.columns;
         column += static_cast<Index>(blockDim.x) * packet) {
      const Packet<T> gradient = load<T>(a.gradient, token, column);
      const Packet<T> row = a.rows.data != nullptr ? load<T>(a.rows, slot, column) : Packet<T>{};
      float scaled[packet];
#pragma unroll
      for (int i = 0; i < packet; ++i) {
        scaled[i] = weight * gradient[i];
        dot += gradient[i] * row[i];
      }
      store<T>(a.of_rows, slot, column, scaled);
    }
    if (a.rows.data == nullptr) continue;
    dot = block_reduce(dot, Sum{});
    if (threadIdx.x == 0) *address<float>(a.of_weights, token, choice) = dot;
  }
}

}  // namespace actorpp::ops::kernel
