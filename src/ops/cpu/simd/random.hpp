#pragma once

#include "ops/cpu/kernels.hpp"
#include "ops/cpu/simd/vector.hpp"
#include "ops/random_bits.hpp"

namespace actorpp::ops::cpu::ACTORPP_INSTRUCTION_SET {

// `Bits` is one word or a vector of them, so a vector may run along a row or down a column.
template <class Bits>
Bits scramble(Bits x) {
  x = (x ^ (x >> 16)) * first_multiplier;
  x = (x ^ (x >> 15)) * second_multiplier;
  return x ^ (x >> 15);
}
template <class Bits>
Bits row_bits(uint64_t key, Bits row) {
  return scramble(row + static_cast<uint32_t>(key >> 32));
}
template <class Bits>
Bits column_bits(uint64_t key, Bits column) {
  return scramble(column + static_cast<uint32_t>(key));
}

inline Words counting_from(int64_t first) {
  return __builtin_bit_cast(Words, lane_numbers()) + static_cast<uint32_t>(first);
}

/// Numbers in (0, 1), from row_bits ^ column_bits.
inline Floats fractions(Words crossed) {
  const auto top = __builtin_bit_cast(Integers, scramble(crossed) >> (32 - fraction_bits));
  return (__builtin_convertvector(top, Floats) + 0.5F) * (1.0F / (1 << fraction_bits));
}

inline Floats dropout_factors(const DropoutMask& mask, Words crossed) {
  return fractions(crossed) > mask.probability ? broadcast(mask.kept_factor) : Floats{};
}

}  // namespace actorpp::ops::cpu::ACTORPP_INSTRUCTION_SET
