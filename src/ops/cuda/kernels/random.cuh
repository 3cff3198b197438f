#pragma once

#include "ops/cuda/kernels/arguments.hpp"
#include "ops/random_bits.hpp"

// The bits of random_bits.hpp, so a GPU drops just the elements that the CPU drops.
namespace actorpp::ops::kernel {

__device__ __forceinline__ unsigned scramble(unsigned x) {
  x = (x ^ x >> 16) * first_multiplier;
  x = (x ^ x >> 15) * second_multiplier;
  return x ^ x >> 15;
}

__device__ __forceinline__ unsigned row_bits(unsigned long key, Index row) {
  return scramble(static_cast<unsigned>((key >> 32) + row));
}
__device__ __forceinline__ unsigned column_bits(unsigned long key, Index column) {
  return scramble(static_cast<unsigned>(key + column));
}

__device__ __forceinline__ float dropout_factor(const DropoutRule& rule, unsigned of_row,
                                                unsigned of_column) {
  const unsigned fraction = scramble(of_row ^ of_column) >> (32 - fraction_bits);
  return fraction >= rule.least_kept ? rule.kept_scale : 0;
}

}  // namespace actorpp::ops::kernel
