#pragma once

#include <cstdint>

#ifdef __AVX2__
#include <immintrin.h>
#endif

// The build names the namespace after the instruction set that it compiles this folder for. Call no
// inline function from outside that namespace, std::min included: the linker keeps one copy of it
// for the whole program, and that might be the one in AVX-512.
#ifndef ACTORPP_INSTRUCTION_SET
#define ACTORPP_INSTRUCTION_SET baseline
#endif

namespace actorpp::ops::cpu::ACTORPP_INSTRUCTION_SET {

#if defined(__AVX512F__)
inline constexpr int lanes = 16;
inline constexpr int vector_registers = 32;
#elif defined(__AVX2__)
inline constexpr int lanes = 8;
inline constexpr int vector_registers = 16;
#elif defined(__aarch64__)
inline constexpr int lanes = 4;
inline constexpr int vector_registers = 32;
#else
inline constexpr int lanes = 4;
inline constexpr int vector_registers = 16;
#endif

using Floats [[gnu::vector_size(4 * lanes)]] = float;
using Words [[gnu::vector_size(4 * lanes)]] = uint32_t;
using Integers [[gnu::vector_size(4 * lanes)]] = int32_t;
using UnalignedFloats [[gnu::vector_size(4 * lanes), gnu::aligned(4)]] = float;

inline constexpr int64_t cache_line_floats = 16;
inline constexpr float infinity = __builtin_inff();

template <class T>
constexpr T smaller(T a, T b) {
  return b < a ? b : a;
}
template <class T>
constexpr T larger(T a, T b) {
  return a < b ? b : a;
}
constexpr int64_t divide_up(int64_t count, int64_t unit) { return (count + unit - 1) / unit; }
constexpr int64_t round_up(int64_t count, int64_t unit) { return divide_up(count, unit) * unit; }

inline Floats broadcast(float x) { return x - Floats{}; }

inline Integers lane_numbers() {
  Integers numbers{};
  for (int lane = 0; lane < lanes; ++lane) numbers[lane] = lane;
  return numbers;
}

inline Floats load(const float* from) { return *reinterpret_cast<const UnalignedFloats*>(from); }
inline void store(float* to, Floats x) { *reinterpret_cast<UnalignedFloats*>(to) = x; }

/// Touches only the first `count` floats. The other lanes are zero.
inline Floats load(const float* from, int count) {
  if (count == lanes) return load(from);
#if defined(__AVX512F__)
  return _mm512_maskz_loadu_ps((1U << count) - 1, from);
#elif defined(__AVX2__)
  return _mm256_maskload_ps(from, __builtin_bit_cast(__m256i, lane_numbers() < count));
#else
  Floats x{};
  for (int lane = 0; lane < lanes; ++lane) x[lane] = lane < count ? from[lane] : 0;
  return x;
#endif
}

inline void store(float* to, Floats x, int count) {
  if (count == lanes) return store(to, x);
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(to, (1U << count) - 1, x);
#elif defined(__AVX2__)
  _mm256_maskstore_ps(to, __builtin_bit_cast(__m256i, lane_numbers() < count), x);
#else
  for (int lane = 0; lane < lanes; ++lane) {
    if (lane < count) to[lane] = x[lane];
  }
#endif
}

/// The first `count` lanes of `x`, then `filler`.
inline Floats first_lanes(Floats x, int count, float filler) {
  if (count == lanes) return x;
  return lane_numbers() < count ? x : broadcast(filler);
}

/// Calls body(offset, lanes in use) over `count` elements.
template <class Body>
[[gnu::always_inline, gnu::flatten]] inline void each_vector(int64_t count, Body body) {
  int64_t offset = 0;
  for (; offset + lanes <= count; offset += lanes) body(offset, lanes);
  if (offset < count) body(offset, static_cast<int>(count - offset));
}

}  // namespace actorpp::ops::cpu::ACTORPP_INSTRUCTION_SET
