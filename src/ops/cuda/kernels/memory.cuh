#pragma once

#include "ops/cuda/kernels/arguments.hpp"

// Every access to global memory goes through here, so addresses are computed in 64 bits in one
// place, and no kernel needs a variant for ragged or unaligned operands.
namespace actorpp::ops::kernel {

using Float = float;
template <bool fp16>
struct Float16 {
  static constexpr bool is_fp16 = fp16;
  unsigned short bits;

  /// A word holds a pair, with the first in its lower half.
  static __device__ __forceinline__ unsigned pair(float first, float second) {
    return fp16 ? to_half_pair(first, second) : to_bfloat16_pair(first, second);
  }
  static __device__ __forceinline__ float of_pair(unsigned word, bool second) {
    if constexpr (fp16) {
      return from_half_pair(word, second);
    } else {
      return __uint_as_float(second ? word & ~0xffffu : word << 16);
    }
  }
};
using BFloat16 = Float16<false>;
using Half = Float16<true>;

__device__ __forceinline__ float widened(float x) { return x; }
template <bool fp16>
__device__ __forceinline__ float widened(Float16<fp16> x) {
  return Float16<fp16>::of_pair(x.bits, false);
}
template <class T>
__device__ __forceinline__ T narrowed(float x) {
  if constexpr (sizeof(T) == 4) {
    return x;
  } else {
    return {static_cast<unsigned short>(T::pair(x, 0))};
  }
}

__device__ __forceinline__ float infinity() { return __uint_as_float(0x7f800000); }

template <class T>
__device__ __forceinline__ T* address(const Matrix& matrix, Index row, Index column = 0) {
  return static_cast<T*>(matrix.data) + (row * matrix.stride + column);
}

template <class T>
__device__ __forceinline__ Matrix columns_of(Matrix matrix, Index first, Index count) {
  matrix.data = address<T>(matrix, 0, first);
  matrix.columns = count;
  return matrix;
}

/// Elements as they lie in memory. They are widened only when used, so that several loads can be in
/// flight.
template <class T, int count = packet>
struct alignas(sizeof(T) * count < 16 ? sizeof(T) * count : 16) Packet {
  unsigned words[sizeof(T) * count / 4];

  __device__ __forceinline__ float operator[](int index) const {
    if constexpr (sizeof(T) == 4) {
      return __uint_as_float(words[index]);
    } else {
      return T::of_pair(words[index / 2], index % 2 != 0);
    }
  }
};

template <class T, int count>
__device__ __forceinline__ Packet<T, count> packed(const float (&values)[count]) {
  Packet<T, count> result;
#pragma unroll
  for (int word = 0; word < static_cast<int>(sizeof result / 4); ++word) {
    if constexpr (sizeof(T) == 4) {
      result.words[word] = __float_as_uint(values[word]);
    } else {
      result.words[word] = T::pair(values[2 * word], values[2 * word + 1]);
    }
  }
  return result;
}

template <class T, int count>
__device__ __forceinline__ bool is_whole_packet(const Matrix& matrix, const T* first,
                                                Index column) {
  return column >= 0 && column + count <= matrix.columns &&
         reinterpret_cast<unsigned long>(first) % alignof(Packet<T, count>) == 0;
}

/// Columns outside the matrix read as `fill`.
template <class T, int count = packet>
__device__ __forceinline__ Packet<T, count> load(const Matrix& matrix, Index row, Index column,
                                                 float fill = 0) {
  const T* first = address<T>(matrix, row, column);
  if (is_whole_packet<T, count>(matrix, first, column)) {
    return *reinterpret_cast<const Packet<T, count>*>(first);
  }
  float values[count];
#pragma unroll
  for (int index = 0; index < count; ++index) {
    const bool inside = column + index >= 0 && column + index < matrix.columns;
    values[index] = inside ? widened(first[index]) : fill;
  }
  return packed<T>(values);
}

/// Columns outside the matrix are left out.
template <class T, int count>
__device__ __forceinline__ void store(const Matrix& matrix, Index row, Index column,
                                      const float (&values)[count]) {
  T* first = address<T>(matrix, row, column);
  if (is_whole_packet<T, count>(matrix, first, column)) {
    *reinterpret_cast<Packet<T, count>*>(first) = packed<T>(values);
    return;
  }
#pragma unroll
  for (int index = 0; index < count; ++index) {
    const bool inside = column + index >= 0 && column + index < matrix.columns;
    if (inside) first[index] = narrowed<T>(values[index]);
  }
}

/// For launches that divide the rows along the grid's x, and the packets of a row along its y.
__device__ __forceinline__ Index own_row() {
  return static_cast<Index>(blockIdx.x) * blockDim.y + threadIdx.y;
}
__device__ __forceinline__ Index own_packet() {
  return static_cast<Index>(blockIdx.y) * blockDim.x + threadIdx.x;
}

}  // namespace actorpp::ops::kernel
