#include "ops/cuda/dropout.hpp"

#include <ATen/ops/native_dropout_backward.h>
#include <ATen/ops/rsub.h>

#include <cmath>
#include <limits>
#include <utility>

#include "ops/cuda/padded_rows.hpp"
#include "ops/random_bits.hpp"

namespace actorpp::ops::cuda {
namespace {

// random_bits.hpp's scramble, and the first xorshift of the next, which distributes over xor.
int32_t hash_of(uint32_t x) {
  x = (x ^ x >> 16) * first_multiplier;
  x = (x ^ x >> 15) * second_multiplier;
  x ^= x >> 15;
  return static_cast<int32_t>(x ^ x >> 16);
}

}  // namespace

void hash_rows(std::vector<int32_t>& hashes, uint64_t key, int64_t first, int64_t count) {
  hash_columns(hashes, (key >> 32) + first, count);
}

void hash_columns(std::vector<int32_t>& hashes, uint64_t key, int64_t count) {
  for (int64_t index = 0; index < count; ++index) {
    hashes.push_back(hash_of(static_cast<uint32_t>(key + index)));
  }
}

// ATen has no unsigned shift or comparison. So the first shift is masked, and the second product is
// offset by -2^31, after which signed order is unsigned order.
at::Tensor kept_elements(at::Tensor pairs, double probability) {
  constexpr int64_t offset = std::numeric_limits<int32_t>::min();
  at::Tensor bits = std::move(pairs);
  bits.mul_(int64_t{first_multiplier});
  bits.bitwise_xor_(bits.bitwise_right_shift(15).bitwise_and_(0x1ffff));
  bits = at::rsub(bits, offset, -int64_t{second_multiplier});
  bits.bitwise_xor_(bits.bitwise_right_shift(15).sub_(offset >> 15));

  const double dropped = std::ldexp(double{static_cast<float>(probability)}, fraction_bits);
  const auto least_kept = static_cast<int64_t>(std::floor(dropped + 0.5)) << (32 - fraction_bits);
  return least_kept > 0 ? bits.gt(least_kept - 1 + offset) : bits.ge(offset);
}

at::Tensor dropout(const at::Tensor& x, std::span<const int64_t> lengths, const Dropout& dropout) {
  std::vector<int32_t> rows;
  std::vector<int32_t> columns;
  std::vector<int32_t> sequence_of_row;
  for (int32_t sequence = 0; sequence < std::ssize(lengths); ++sequence) {
    hash_rows(rows, dropout.keys[sequence], 0, lengths[sequence]);
    hash_columns(columns, dropout.keys[sequence], x.size(1));
    sequence_of_row.resize(rows.size(), sequence);
  }
  at::Tensor pairs = upload_numbers(columns, x.device())
                         .view({-1, x.size(1)})
                         .index_select(0, upload_numbers(sequence_of_row, x.device()));
  pairs.bitwise_xor_(upload_numbers(rows, x.device()).unsqueeze(1));
  // This is x * mask * scale in one kernel.
  return at::native_dropout_backward(x.contiguous(),
                                     kept_elements(std::move(pairs), dropout.probability),
                                     kept_scale(dropout.probability));
}

}  // namespace actorpp::ops::cuda
