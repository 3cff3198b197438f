#include "ops/cpu/simd/entries.hpp"

namespace actorpp::ops::cpu::ACTORPP_INSTRUCTION_SET {
namespace {

using Halves [[gnu::vector_size(2 * lanes)]] = uint16_t;

constexpr uint32_t fp32_infinity = 0x7f800000;

// GCC's own conversion takes several instructions where one does.
Words extended(Halves halves) {
#if defined(__AVX512F__)
  return __builtin_bit_cast(
      Words, _mm512_maskz_cvtepu16_epi32(0xffff, __builtin_bit_cast(__m256i, halves)));
#elif defined(__AVX2__)
  return __builtin_bit_cast(Words, _mm256_cvtepu16_epi32(__builtin_bit_cast(__m128i, halves)));
#else
  return __builtin_convertvector(halves, Words);
#endif
}

/// Without its lowest `Count` bits, rounded to nearest even.
template <int Count>
Words shortened(Words bits) {
  return (bits + ((1U << (Count - 1)) - 1) + (bits >> Count & 1)) >> Count;
}

// A bf16 number is the upper half of an fp32 one.
Floats from_bf16(Halves halves) { return __builtin_bit_cast(Floats, extended(halves) << 16); }

Halves to_bf16(Floats x) {
  constexpr uint32_t quiet_nan = 0x7fc0;
  const auto bits = __builtin_bit_cast(Words, x);
  return __builtin_convertvector(
      (bits & 0x7fffffff) > fp32_infinity ? Words{} + quiet_nan : shortened<16>(bits), Halves);
}

#if defined(__AVX512F__)
Floats from_fp16(Halves halves) {
  return _mm512_maskz_cvtph_ps(0xffff, __builtin_bit_cast(__m256i, halves));
}
Halves to_fp16(Floats x) {
  return __builtin_bit_cast(Halves, _mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT));
}
#elif defined(__AVX2__)
Floats from_fp16(Halves halves) { return _mm256_cvtph_ps(__builtin_bit_cast(__m128i, halves)); }
Halves to_fp16(Floats x) {
  return __builtin_bit_cast(Halves, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}
#else
constexpr uint32_t fp16_infinity = 0x7c00;
constexpr uint32_t fp16_least_normal = 0x0400;
constexpr uint32_t exponent_bias_gap = (127 - 15) << 23;

// The fractions of fp32 numbers from 0.5 to 1 count in steps of 2^-24, as fp16's subnormals do.
constexpr uint32_t one_half = 0x3f000000;

Floats from_fp16(Halves halves) {
  const Words bits = extended(halves);
  const Words size = bits & 0x7fff;
  const Floats subnormal = __builtin_bit_cast(Floats, size | one_half) - 0.5F;
  const Words finite = size < fp16_least_normal ? __builtin_bit_cast(Words, subnormal)
                                                : (size << 13) + exponent_bias_gap;
  return __builtin_bit_cast(
      Floats, (bits ^ size) << 16 | (size < fp16_infinity ? finite : size << 13 | fp32_infinity));
}

Halves to_fp16(Floats x) {
  constexpr uint32_t quiet_nan = 0x7e00;
  const auto bits = __builtin_bit_cast(Words, x);
  const Words size = bits & 0x7fffffff;
  const auto magnitude = __builtin_bit_cast(Floats, size);
  const Words finite = magnitude < 0x1p-14F ? __builtin_bit_cast(Words, magnitude + 0.5F) - one_half
                                            : shortened<13>(size - exponent_bias_gap);
  const Words beyond = size > fp32_infinity ? Words{} + quiet_nan : Words{} + fp16_infinity;
  return __builtin_convertvector((bits ^ size) >> 16 | (magnitude < 0x1p16F ? finite : beyond),
                                 Halves);
}
#endif

template <Floats Convert(Halves)>
void widen_with(const uint16_t* from, float* to, int64_t count) {
  each_vector(count, [=](int64_t at, int used) {
    Halves halves{};
    __builtin_memcpy(&halves, from + at, used * sizeof(uint16_t));
    store(to + at, Convert(halves), used);
  });
}

template <Halves Convert(Floats)>
void narrow_with(const float* from, uint16_t* to, int64_t count) {
  each_vector(count, [=](int64_t at, int used) {
    const Halves halves = Convert(load(from + at, used));
    __builtin_memcpy(to + at, &halves, used * sizeof(uint16_t));
  });
}

}  // namespace

void widen(HalfFormat format, const uint16_t* from, float* to, int64_t count) {
  (format == HalfFormat::Bf16 ? widen_with<from_bf16> : widen_with<from_fp16>)(from, to, count);
}

void narrow(HalfFormat format, const float* from, uint16_t* to, int64_t count) {
  (format == HalfFormat::Bf16 ? narrow_with<to_bf16> : narrow_with<to_fp16>)(from, to, count);
}

}  // namespace actorpp::ops::cpu::ACTORPP_INSTRUCTION_SET
