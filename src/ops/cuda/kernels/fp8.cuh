#pragma once

#include "ops/cuda/kernels/memory.cuh"
#include "ops/cuda/kernels/reduce.cuh"

namespace actorpp::ops::kernel {

/// ops::scale_for
__device__ __forceinline__ float scale_for(float amax, bool e5m2) {
  const unsigned bits =
      Max{}(magnitude_bits(amax / (e5m2 ? 57344 : 448)), magnitude_bits(0x1p-60f));
  return __uint_as_float((bits + 0x007fffff) & 0x7f800000);
}

/// For the greatest of the maxima. Each warp finds it, which saves a launch.
__device__ __forceinline__ float fp8_scale(const CastToFp8& a, int lane) {
  unsigned largest = 0;
  for (Index index = lane; index < a.maxima.columns; index += 32) {
    largest = Max{}(largest, magnitude_bits(*address<float>(a.maxima, 0, index)));
  }
  largest = warp_reduce(largest, Max{});
  return scale_for(largest == 0 ? 1 : __uint_as_float(largest), a.e5m2);
}

/// The rows of fp8 results are multiples of 16, so every packet is whole and aligned.
__device__ __forceinline__ void store_fp8(const Matrix& matrix, Index row, Index column,
                                          const float (&x)[packet], bool e5m2) {
  if (row >= matrix.rows || column >= matrix.columns) return;
  *reinterpret_cast<Packet<char>*>(address<char>(matrix, row, column)) = {
      {to_fp8_pair(x[0], x[1], e5m2) | to_fp8_pair(x[2], x[3], e5m2) << 16,
       to_fp8_pair(x[4], x[5], e5m2) | to_fp8_pair(x[6], x[7], e5m2) << 16}};
}

/// With zeros outside the matrix.
template <class T>
__device__ __forceinline__ void load_square(Packet<T> (&square)[packet], const Matrix& matrix,
                                            Index row, Index column) {
#pragma unroll
  for (int j = 0; j < packet; ++j) {
    square[j] = row + j < matrix.rows ? load<T>(matrix, row + j, column) : Packet<T>{};
  }
}

// A thread transposes its square in its registers.
template <class T>
__device__ __forceinline__ void run(const CastToFp8& a) {
  const Index row = own_row() * packet;
  const Index column = own_packet() * packet;
  const int lane = (threadIdx.y * blockDim.x + threadIdx.x) % 32;
  Packet<T> square[packet];
  load_square(square, a.input, row, column);
  const float scale = fp8_scale(a, lane);
  if (row == 0 && column == 0) *address<float>(a.scale, 0) = scale;
  const float inverse = 1 / scale;  // exact, for a power of two

  unsigned largest = 0;
#pragma unroll
  for (int j = 0; j < packet; ++j) {
    float across[packet];
    float down[packet];
#pragma unroll
    for (int i = 0; i < packet; ++i) {
      largest = Max{}(largest, magnitude_bits(square[j][i]));
      across[i] = square[j][i] * inverse;
      down[i] = square[i][j] * inverse;
    }
    store_fp8(a.values, row + j, column, across, a.e5m2);
    store_fp8(a.transposed, column + j, row, down, a.e5m2);
  }
  if (a.observed.data == nullptr) return;
  largest = warp_reduce(largest, Max{});
  unsigned* const observed = address<unsigned>(a.observed, 0);
  // A stale read only costs an atomic operation, and most warps need none.
  if (lane == 0 && largest > *observed) atomicMax(observed, largest);
}

// A tile's lines are its rows and then its columns. Each thread loads a square, and then finds the
// scale of one line from the amax in each square along it.
template <class T>
__device__ __forceinline__ void run(const CastBlocksToFp8& a) {
  constexpr int side = CastBlocksToFp8::side;
  static_assert(CastBlocksToFp8::max_threads == 2 * side);
  __shared__ unsigned maxima[side / packet][2 * side + 1];  // the 1 spreads them over the banks
  __shared__ float inverses[2 * side];
  // A warp takes 4 x 8 squares, so that it writes whole sectors of both results.
  const int down = threadIdx.x / 64 * 4 + threadIdx.x / 8 % 4;
  const int across = threadIdx.x / 32 % 2 * 8 + threadIdx.x % 8;
  const Index row = static_cast<Index>(blockIdx.x) * side + down * packet;
  const Index column = static_cast<Index>(blockIdx.y) * side + across * packet;
  Packet<T> square[packet];
  load_square(square, a.input, row, column);
#pragma unroll
  for (int j = 0; j < packet; ++j) {
    unsigned of_row = 0;
    unsigned of_column = 0;
#pragma unroll
    for (int i = 0; i < packet; ++i) {
      of_row = Max{}(of_row, magnitude_bits(square[j][i]));
      of_column = Max{}(of_column, magnitude_bits(square[i][j]));
    }
    maxima[across][down * packet + j] = of_row;
    maxima[down][side + across * packet + j] = of_column;
  }
  __syncthreads();

  unsigned largest = 0;
#pragma unroll
  for (const auto& of_squares : maxima) largest = Max{}(largest, of_squares[threadIdx.x]);
  if (a.squares) largest = block_reduce(largest, Max{});
  const float scale = scale_for(__uint_as_float(largest), a.e5m2);
  inverses[threadIdx.x] = 1 / scale;
  const auto store_scale = [&](const Matrix& scales, Index tile_row, Index tile_column, int line) {
    if (scales.data == nullptr) return;
    if (a.squares) {
      if (line == 0) *address<float>(scales, tile_row, tile_column) = scale;
    } else if (tile_row * side + line < scales.columns) {
      *address<float>(scales, tile_column, tile_row * side + line) = scale;
    }
  };
  if (threadIdx.x < side) {
    store_scale(a.scales, blockIdx.x, blockIdx.y, threadIdx.x);
  } else {
    store_scale(a.transposed_scales, blockIdx.y, blockIdx.x, threadIdx.x - side);
  }
  __syncthreads();

#pragma unroll
  for (int j = 0; j < packet; ++j) {
    float of_row[packet];
    float of_column[packet];
#pragma unroll
    for (int i = 0; i < packet; ++i) {
      of_row[i] = square[j][i] * inverses[down * packet + j];
      of_column[i] = square[i][j] * inverses[side + across * packet + j];
    }
    store_fp8(a.values, row + j, column, of_row, a.e5m2);
    store_fp8(a.transposed, column + j, row, of_column, a.e5m2);
  }
}

}  // namespace actorpp::ops::kernel
