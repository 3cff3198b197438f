#include "ops/cpu/simd/random.hpp"

#include "ops/cpu/simd/entries.hpp"
#include "ops/cpu/simd/math.hpp"

namespace actorpp::ops::cpu::ACTORPP_INSTRUCTION_SET {
namespace {

inline Words along_row(uint64_t key, int64_t row, int64_t first_column) {
  return row_bits(key, static_cast<uint32_t>(row)) ^ column_bits(key, counting_from(first_column));
}

}  // namespace

void fill_normal(float* out, int64_t count, uint64_t key, int64_t row, float deviation) {
  each_vector(count, [=](int64_t at, int used) {
    const Floats radius = square_root(-2.0F * logarithm(fractions(along_row(key, row, at))));
    const Floats turn = fractions(along_row(key, row, fill_row_length + at)) - 0.5F;
    store(out + at, sine(turn * std::numbers::pi_v<float>) * radius * deviation, used);
  });
}

void fill_uniform(float* out, int64_t count, uint64_t key, int64_t row, float bound) {
  each_vector(count, [=](int64_t at, int used) {
    store(out + at, (fractions(along_row(key, row, at)) - 0.5F) * (2 * bound), used);
  });
}

void dropout(const float* x, float* out, int64_t count, const DropoutMask& mask, int64_t row) {
  each_vector(count, [=](int64_t at, int used) {
    store(out + at, load(x + at, used) * dropout_factors(mask, along_row(mask.key, row, at)), used);
  });
}

}  // namespace actorpp::ops::cpu::ACTORPP_INSTRUCTION_SET
