#include <ATen/ops/arange.h>

#include <algorithm>
#include <numbers>

#include "ops/random_bits.hpp"
#include "ops/reference/reference.hpp"

namespace actorpp::ops::reference {
namespace {

constexpr int64_t low_half = 0xffffffff;

at::Tensor xorshift(const at::Tensor& x, int bits) {
  return x.bitwise_right_shift(bits).bitwise_xor_(x);
}

at::Tensor scramble(at::Tensor x) {
  x = xorshift(x, 16).mul_(int64_t{first_multiplier}).bitwise_and_(low_half);
  x = xorshift(x, 15).mul_(int64_t{second_multiplier}).bitwise_and_(low_half);
  return xorshift(x, 15);
}

at::Tensor counting(int64_t first, int64_t count, at::Device device) {
  return at::arange(first, first + count, at::TensorOptions(device).dtype(at::kLong));
}

/// [rows, columns] in fp32, each in (0, 1).
at::Tensor fractions(const at::Tensor& rows, int64_t columns, uint64_t key) {
  const auto counters = [](const at::Tensor& indices, uint64_t start) {
    return scramble(indices.add(static_cast<int64_t>(start & low_half)).bitwise_and_(low_half));
  };
  const at::Tensor bits =
      scramble(counters(rows, key >> 32)
                   .unsqueeze(1)
                   .bitwise_xor(counters(counting(0, columns, rows.device()), key)));
  return bits.bitwise_right_shift_(32 - fraction_bits)
      .to(at::kFloat)
      .add_(0.5)
      .div_(1 << fraction_bits);
}

/// Fills a few rows at a time, since the integers behind them take several times their memory.
template <class MakeRows>
void fill_rows(const at::Tensor& out, const MakeRows& make_rows) {
  const int64_t block = (out.is_cpu() ? 64 : 1024) * fill_row_length;  // a GPU pays for each launch
  const at::Tensor flat = out.view(-1);
  for (int64_t start = 0; start < flat.numel(); start += block) {
    const int64_t count = std::min(block, flat.numel() - start);
    const int64_t rows = (count + fill_row_length - 1) / fill_row_length;
    flat.narrow(0, start, count)
        .copy_(make_rows(counting(start / fill_row_length, rows, out.device()))
                   .flatten()
                   .narrow(0, 0, count));
  }
}

}  // namespace

void fill_normal(const at::Tensor& out, uint64_t key, double deviation) {
  // Box and Muller's method: a row's first half of fractions gives radii, its second half angles.
  fill_rows(out, [&](const at::Tensor& rows) {
    const auto halves = fractions(rows, 2 * fill_row_length, key).chunk(2, 1);
    const at::Tensor radius = halves[0].log().mul_(-2).sqrt_();
    return halves[1].sub(0.5).mul_(std::numbers::pi).sin_().mul_(radius).mul_(deviation);
  });
}

void fill_uniform(const at::Tensor& out, uint64_t key, double bound) {
  fill_rows(out, [&](const at::Tensor& rows) {
    return fractions(rows, fill_row_length, key).sub_(0.5).mul_(2 * bound);
  });
}

at::Tensor dropout_factors(const at::Tensor& rows, int64_t columns, uint64_t key,
                           double probability, at::ScalarType type) {
  const at::Tensor kept = fractions(rows, columns, key).gt(static_cast<float>(probability));
  return kept.to(type).mul_(probability < 1 ? 1 / (1 - probability) : 0);
}

at::Tensor dropout(const at::Tensor& x, std::span<const int64_t> lengths, const Dropout& dropout) {
  at::Tensor result = x.clone(at::MemoryFormat::Contiguous);
  int64_t start = 0;
  for (size_t sequence = 0; sequence < lengths.size(); start += lengths[sequence++]) {
    result.narrow(0, start, lengths[sequence])
        .mul_(dropout_factors(counting(0, lengths[sequence], x.device()), x.size(1),
                              dropout.keys[sequence], dropout.probability, wide_type(x)));
  }
  return result;
}

}  // namespace actorpp::ops::reference
