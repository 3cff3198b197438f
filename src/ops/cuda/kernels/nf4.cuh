#pragma once

#include "ops/cuda/kernels/memory.cuh"

namespace actorpp::ops::kernel {

// A tree of selections, as an indexed read of the arguments would serialize a warp.
__device__ __forceinline__ float nf4_level(const DequantizeNf4& a, unsigned code) {
  float left[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) left[i] = (code & 8) != 0 ? a.levels[i + 8] : a.levels[i];
#pragma unroll
  for (int i = 0; i < 4; ++i) left[i] = (code & 4) != 0 ? left[i + 4] : left[i];
#pragma unroll
  for (int i = 0; i < 2; ++i) left[i] = (code & 2) != 0 ? left[i + 2] : left[i];
  return (code & 1) != 0 ? left[1] : left[0];
}

template <class T>
__device__ __forceinline__ void run(const DequantizeNf4& a) {
  const Index row = own_row();
  const Index column = own_packet() * packet;
  if (row >= a.output.rows || column >= a.output.columns) return;
  const Index first = a.first + row * a.output.columns + column;
  float values[packet];
#pragma unroll
  for (int i = 0; i < packet; ++i) {
    const Index at = column + i < a.output.columns ? first + i : first;
    const unsigned pair = *address<unsigned char>(a.codes, 0, at >> 1);
    values[i] = nf4_level(a, (at & 1) != 0 ? pair : pair >> 4) *
                *address<float>(a.maxima, 0, at >> a.group_bits);
  }
  store<T>(a.output, row, column, values);
}

}  // namespace actorpp::ops::kernel
