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

at::Tensor yarn_frequencies(const at::Tensor& periods, const RotaryPositions& positions) {
  const RotaryPositions::Yarn& yarn = *positions.yarn;
  const auto width = static_cast<double>(positions.width);
  const auto column_of = [&](double rotations) {
    return width *
           std::log(static_cast<double>(yarn.original_positions) /
                    (rotations * 2 * std::numbers::pi)) /
           (2 * std::log(positions.theta));
  };
  const double fast = column_of(yarn.fast_rotations);
  const double slow = column_of(yarn.slow_rotations);
  const double low = std::max(yarn.truncate ? std::floor(fast) : fast, 0.0);
  const double high = std::min(yarn.truncate ? std::ceil(slow) : slow, width - 1);
  const at::Tensor kept = at::arange(periods.numel(), at::kFloat)
                              .sub(low)
                              .div(high == low ? 0.001 : high - low)
                              .clamp(0, 1)
                              .neg()
                              .add(1);
  return periods.mul(positions.factor)
      .reciprocal()
      .mul(kept.neg().add(1))
      .add(periods.reciprocal().mul(kept));
}

std::vector<std::vector<float>> rotary_frequencies(const RotaryPositions& positions) {
  const at::Tensor exponents = at::arange(0, positions.width, 2, at::kFloat).div(positions.width);
  const at::Tensor periods = at::pow(positions.theta, exponents);
  const auto listed = [](const at::Tensor& x) {
    return std::vector(x.const_data_ptr<float>(), x.const_data_ptr<float>() + x.numel());
  };
  if (const auto& rope = positions.long_rope) {
    return {listed(at::tensor(rope->short_factors).mul(periods).reciprocal()),
            listed(at::tensor(rope->long_factors).mul(periods).reciprocal())};
  }
  if (positions.yarn) return {listed(yarn_frequencies(periods, positions))};
  const at::Tensor plain = periods.reciprocal();
  return {listed(positions.ramp ? ramped(plain, positions.factor, *positions.ramp)
                                : plain.div(positions.factor))};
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

Rotary::Rotary(const RotaryPositions& positions)
    : frequencies_(rotary_frequencies(positions)),
      short_positions_(positions.long_rope ? positions.long_rope->original_positions : INT64_MAX),
      amplitude_(static_cast<float>(positions.amplitude)) {}

std::vector<Segment> Rotary::locate(Rows rows, std::span<const int64_t> lengths) const {
  std::vector<Segment> located(rows.begin(), rows.end());
  for (Segment& segment : located)
    segment.sample = lengths[segment.sample] > short_positions_ ? 1 : 0;
  return located;
}

void Rotary::grow_table(int64_t positions, const at::TensorOptions& options) const {
  const int64_t sets = std::ssize(frequencies_);
  const int64_t held = table_.cos.defined() ? table_.cos.size(0) / sets : 0;
  if (positions <= held) return;
  const int64_t rows = std::max(positions, 2 * held);
  const at::Tensor both = at::empty({2, sets * rows, width() / 2}, at::kFloat);
  float* cos = both.data_ptr<float>();
  float* sin = cos + both.stride(0);
  // One element at a time, so that no bit depends on how far the table has grown.
  for (int64_t row = 0; row < sets * rows; ++row) {
    for (const float frequency : frequencies_[row / rows]) {
      const float angle = static_cast<float>(row % rows) * frequency;
      *cos++ = std::cos(angle) * amplitude_;
      *sin++ = std::sin(angle) * amplitude_;
    }
  }
  const at::Tensor placed = upload(both.to(options.dtype()), options.device());
  table_ = {placed[0], placed[1]};
}

Rotary::Angles Rotary::angles(Rows rows, const at::Tensor& like) const {
  if (!std::ranges::equal(rows, last_rows_)) {
    grow_table(reach_of(rows),
               like.options().dtype(at::promoteTypes(like.scalar_type(), at::kFloat)));
    std::vector<Segment> runs(rows.begin(), rows.end());
    for (Segment& run : runs)
      run.first += run.sample * table_.cos.size(0) / std::ssize(frequencies_);
    if (runs.size() == 1) {
      last_angles_ = {table_.cos.narrow(0, runs.front().first, runs.front().count),
                      table_.sin.narrow(0, runs.front().first, runs.front().count)};
    } else {
      const at::Tensor positions = index_tensor(positions_of(runs), like.device());
      last_angles_ = {table_.cos.index_select(0, positions), table_.sin.index_select(0, positions)};
    }
    last_rows_.assign(rows.begin(), rows.end());
  }
  return last_angles_;
}

void Rotary::operator()(const at::Tensor& heads, Rows rows, bool inverse) const {
  if (heads.size(0) == 0) return;
  const auto [cos, sin] = angles(rows, heads);
  ops::rotate(heads.narrow(2, 0, width()), cos, sin, inverse);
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
