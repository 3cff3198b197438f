#pragma once

namespace actorpp::ops::kernel {

inline constexpr unsigned all_lanes = 0xffffffff;

struct Sum {
  template <class T>
  __device__ __forceinline__ T operator()(T one, T other) const {
    return one + other;
  }
};
struct Max {
  __device__ __forceinline__ float operator()(float one, float other) const {
    return fmaxf(one, other);
  }
  __device__ __forceinline__ unsigned operator()(unsigned one, unsigned other) const {
    return one > other ? one : other;
  }
};

/// Magnitudes order as their bits do, and a NaN comes above them all, so a maximum keeps it.
__device__ __forceinline__ unsigned magnitude_bits(float x) {
  return __float_as_uint(x) & 0x7fffffff;
}

/// Over the lanes that differ in the bits from `lowest` up to `highest`. Each gets the result.
template <int lowest = 1, int highest = 16, class T, class Combine>
__device__ __forceinline__ T warp_reduce(T value, Combine combine) {
#pragma unroll
  for (int bit = highest; bit >= lowest; bit /= 2) {
    value = combine(value, __shfl_xor_sync(all_lanes, value, bit));
  }
  return value;
}

/// Over a block of whole warps along x. Each thread gets the result.
template <class T, class Combine>
__device__ __forceinline__ T block_reduce(T value, Combine combine) {
  __shared__ T of_warp[32];
  value = warp_reduce(value, combine);
  if (blockDim.x == 32) return value;
  __syncthreads();  // the last call's readers
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  value = of_warp[0];
  for (unsigned warp = 1; warp < blockDim.x / 32; ++warp) value = combine(value, of_warp[warp]);
  return value;
}

}  // namespace actorpp::ops::kernel
