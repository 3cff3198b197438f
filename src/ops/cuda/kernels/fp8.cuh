#pragma once

#include "ops/cuda/kernels/memory.cuh"
#include "ops/cuda/kernels/reduce.cuh"

namespace actorpp::ops::kernel {

/// ops::scale_for the greatest of the maxima. Each warp finds it, which saves a launch.
__device__ __forceinline__ float fp8_scale(const CastToFp8& a, int lane) {
  unsigned largest = 0;
  for (Index index = lane; index < a.maxima.columns; index += 32) {
    largest = Max{}(largest, magnitude_bits(*address<float>(a.maxima, 0, index)));
  }
  largest = warp_reduce(largest, Max{});
  const float ratio = (largest == 0 ? 1 : __uint_as_float(largest)) / (a.e5m2 ? 57344 : 448);
  const unsigned bits = Max{}(magnitude_bits(ratio), magnitude_bits(0x1p-60f));
  return __uint_as_float((bits + 0x007fffff) & 0x7f800000);
}

/// The rows of fp8 results are multiples of 16, so every packet is whole and aligned.
__device__ __forceinline__ void store_fp8(const Matrix& matrix, Index row, Index column,
                                          const float (&x)[packet], bool e5m2) {
  if (row >= matrix.rows || column >= matrix.columns) return;
  *reinterpret_cast<Packet<char>*>(address<char>(matrix, row, column)) = {
      {to_fp8_pair(x[0], x[1], e5m2) | to_fp8_pair(x[2], x[3], e5m2) << 16,
       to_fp8_pair(x[4], x[5], e5m2) | to_fp8_pair(x[6], x[7], e5m2) << 16}};
}

// A thread transposes its square in its registers.
template <class T>
__device__ __forceinline__ void run(const CastToFp8& a) {
  const Index row = own_row() * packet;
  const Index column = own_packet() * packet;
  const int lane = (threadIdx.y * blockDim.x + threadIdx.x) % 32;
  Packet<T> square[packet];
#pragma unroll
  for (int j = 0; j < packet; ++j) {
    square[j] = row + j < a.input.rows ? load<T>(a.input, row + j, column) : Packet<T>{};
  }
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

}  // namespace actorpp::ops::kernel
