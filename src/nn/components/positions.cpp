#include "nn/components/positions.hpp"

#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/pow.h>
#include <ATen/ops/where.h>

#include <algorithm>
#include <cmath>
#include <numbers>

#include "device/device.hpp"
#include "nn/functions.hpp"

namespace actorpp::nn {
namespace {

// These use ATen's own float32 operations, in transformers' order: a frequency that is one bit off
// is a visible angle thousands of positions on, and a logarithm that is one bit off another bucket.

at::Tensor ramped(const at::Tensor& frequencies, double factor, const RotaryPositions::Ramp& ramp) {
  const auto original = static_cast<double>(ramp.original_positions);
  const at::Tensor wavelengths = frequencies.reciprocal().mul(2 * std::numbers::pi);
  const at::Tensor kept = wavelengths.reciprocal()
                              .mul(original)
                              .sub(ramp.low_frequency_factor)
                              .div(ramp.high_frequency_factor - ramp.low_frequency_factor);
  const at::Tensor between =
      kept.neg().add(1).mul(frequencies).div(factor).add(kept.mul(frequencies));
  return at::where(
      wavelengths.gt(original / ramp.low_frequency_factor), frequencies.div(factor),
      at::where(wavelengths.lt(original / ramp.high_frequency_factor), frequencies, between));
}

std::vector<float> rotary_frequencies(const RotaryPositions& positions, int64_t width) {
  const at::Tensor exponents = at::arange(0, width, 2, at::kFloat).div(width);
  const at::Tensor plain = at::pow(positions.theta, exponents).reciprocal();
  const at::Tensor scaled = positions.ramp ? ramped(plain, positions.factor, *positions.ramp)
                                           : plain.div(positions.factor);
  return {scaled.const_data_ptr<float>(), scaled.const_data_ptr<float>() + scaled.numel()};
}

/// Half of the buckets are exact distances, and the rest widen by a constant ratio.
std::vector<int64_t> distance_buckets(int64_t buckets, int64_t max_distance) {
  const int64_t exact = buckets / 2;
  const at::Tensor far =
      at::arange(exact, max_distance + 1, at::kFloat)
          .div(exact)
          .log()
          .div(std::log(static_cast<double>(max_distance) / static_cast<double>(exact)))
          .mul(buckets - exact)
          .to(at::kLong)
          .add(exact)
          .clamp_max(buckets - 1);
  std::vector<int64_t> result = positions_of(whole_samples({&exact, 1}));
  result.insert(result.end(), far.const_data_ptr<int64_t>(),
                far.const_data_ptr<int64_t>() + far.numel());
  return result;
}

}  // namespace

Rotary::Rotary(const RotaryPositions& positions, int64_t head_width)
    : frequencies_(rotary_frequencies(positions, head_width)) {}

void Rotary::grow_table(int64_t positions, const at::TensorOptions& options) const {
  const int64_t held = table_.cos.defined() ? table_.cos.size(0) : 0;
  if (positions <= held) return;
  const int64_t rows = std::max(positions, 2 * held);
  const at::Tensor both = at::empty({2, rows, std::ssize(frequencies_)}, at::kFloat);
  float* cos = both.data_ptr<float>();
  float* sin = cos + both.stride(0);
  // One element at a time, so that no bit depends on how far the table has grown.
  for (int64_t position = 0; position < rows; ++position) {
    for (const float frequency : frequencies_) {
      const float angle = static_cast<float>(position) * frequency;
      *cos++ = std::cos(angle);
      *sin++ = std::sin(angle);
    }
  }
  const at::Tensor placed = upload(both.to(options.dtype()), options.device());
  table_ = {placed[0], placed[1]};
}

Rotary::Angles Rotary::angles(Rows rows, const at::Tensor& like) const {
  if (!std::ranges::equal(rows, last_rows_)) {
    grow_table(reach_of(rows),
               like.options().dtype(at::promoteTypes(like.scalar_type(), at::kFloat)));
    if (rows.size() == 1) {
      last_angles_ = {table_.cos.narrow(0, rows.front().first, rows.front().count),
                      table_.sin.narrow(0, rows.front().first, rows.front().count)};
    } else {
      const at::Tensor positions = index_tensor(positions_of(rows), like.device());
      last_angles_ = {table_.cos.index_select(0, positions), table_.sin.index_select(0, positions)};
    }
    last_rows_.assign(rows.begin(), rows.end());
  }
  return last_angles_;
}

void Rotary::operator()(const at::Tensor& heads, Rows rows, bool inverse) const {
  if (heads.size(0) == 0) return;
  const auto [cos, sin] = angles(rows, heads);
  ops::rotate(heads, cos, sin, inverse);
}

RelativeBias::RelativeBias(const LayerWeights& weights, const RelativeBiasSpec& spec)
    : table_(weights.at(spec.module + ".weight")),
      bidirectional_(spec.bidirectional),
      buckets_a_side_(spec.bidirectional ? spec.buckets / 2 : spec.buckets),
      bucket_by_distance_(distance_buckets(buckets_a_side_, spec.max_distance)) {}

Variable RelativeBias::operator()(Pass& pass, int64_t reach) const {
  const auto bucket = [&](int64_t distance) {
    return bucket_by_distance_[std::min(distance, std::ssize(bucket_by_distance_) - 1)];
  };
  std::vector<int64_t> buckets;
  for (int64_t behind = reach - 1; behind >= 0; --behind) buckets.push_back(bucket(behind));
  for (int64_t ahead = 1; ahead < reach; ++ahead) {
    buckets.push_back(bidirectional_ ? buckets_a_side_ + bucket(ahead) : 0);
  }
  return transpose(pass, look_up(pass, table_, buckets));
}

}  // namespace actorpp::nn
