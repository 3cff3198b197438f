#include "ops/cpu/simd/entries.hpp"

// A bf16 number is the upper half of an fp32 one.
namespace actorpp::ops::cpu::ACTORPP_INSTRUCTION_SET {
namespace {

using Halves [[gnu::vector_size(2 * lanes)]] = uint16_t;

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

}  // namespace

void widen(const uint16_t* from, float* to, int64_t count) {
  each_vector(count, [=](int64_t at, int used) {
    Halves halves{};
    __builtin_memcpy(&halves, from + at, used * sizeof(uint16_t));
    store(to + at, __builtin_bit_cast(Floats, extended(halves) << 16), used);
  });
}

void narrow(const float* from, uint16_t* to, int64_t count) {
  constexpr uint32_t infinite = 0x7f800000;
  constexpr uint32_t quiet_nan = 0x7fc0;
  each_vector(count, [=](int64_t at, int used) {
    const auto bits = __builtin_bit_cast(Words, load(from + at, used));
    const Words nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    const Halves halves = __builtin_convertvector(
        (bits & 0x7fffffff) > infinite ? Words{} + quiet_nan : nearest_even, Halves);
    __builtin_memcpy(to + at, &halves, used * sizeof(uint16_t));
  });
}

}  // namespace actorpp::ops::cpu::ACTORPP_INSTRUCTION_SET
