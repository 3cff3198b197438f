#pragma once

#include <numbers>

#include "ops/cpu/simd/vector.hpp"

// Elementary functions to about one part in 10^7, from their Taylor series.
namespace actorpp::ops::cpu::ACTORPP_INSTRUCTION_SET {

/// The coefficients start with the constant term.
template <class... Higher>
inline Floats polynomial(Floats x, double constant, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return broadcast(static_cast<float>(constant));
  } else {
    return polynomial(x, higher...) * x + static_cast<float>(constant);
  }
}

inline Floats absolute(Floats x) {
  return __builtin_bit_cast(Floats, __builtin_bit_cast(Words, x) & 0x7fffffffU);
}

inline Floats square_root(Floats x) {
  Floats root{};
  for (int lane = 0; lane < lanes; ++lane) root[lane] = __builtin_sqrtf(x[lane]);
  return root;
}

/// For x up to 88. It is exactly 0 for very negative x, and NaN for NaN.
inline Floats exponential(Floats x) {
  // Adding this rounds to an integer, and leaves it in the low bits with the exponent's bias.
  constexpr float rounder = 0x1.8p23F + 127;
  constexpr float ln2_high = 0x1.62ep-1F;  // short enough that its multiples are exact
  constexpr auto ln2_low = static_cast<float>(std::numbers::ln2 - ln2_high);
  const Floats rounded = x * std::numbers::log2e_v<float> + rounder;
  const Floats twos = rounded - rounder;
  const Floats rest = x - twos * ln2_high - twos * ln2_low;
  const Floats power = __builtin_bit_cast(Floats, __builtin_bit_cast(Words, rounded) << 23);
  const Floats series = polynomial(rest, 1, 1, 1. / 2, 1. / 6, 1. / 24, 1. / 120, 1. / 720);
  return x < -87.0F ? Floats{} : series * power;
}

inline Floats sigmoid(Floats x) {
  const Floats decayed = exponential(-absolute(x));
  return (x < 0.0F ? decayed : broadcast(1)) / (1.0F + decayed);
}

/// For positive, finite x.
inline Floats logarithm(Floats x) {
  constexpr auto root_half = __builtin_bit_cast(int32_t, std::numbers::sqrt2_v<float> / 2);
  const auto bits = __builtin_bit_cast(Integers, x);
  const Integers twos = (bits - root_half) >> 23;
  const Floats near_one = __builtin_bit_cast(Floats, bits - twos * (1 << 23));
  const Floats ratio = (near_one - 1.0F) / (near_one + 1.0F);
  return ratio * polynomial(ratio * ratio, 2, 2. / 3, 2. / 5, 2. / 7, 2. / 9) +
         __builtin_convertvector(twos, Floats) * std::numbers::ln2_v<float>;
}

/// For x within a quarter turn of 0.
inline Floats sine(Floats x) {
  return x * polynomial(x * x, 1, -1. / 6, 1. / 120, -1. / 5040, 1. / 362880, -1. / 39916800);
}

}  // namespace actorpp::ops::cpu::ACTORPP_INSTRUCTION_SET
