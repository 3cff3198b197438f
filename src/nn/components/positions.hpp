#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "nn/pass.hpp"

namespace actorpp::nn {

/// Rotary positions. The angles round as transformers' float32 ones do.
class Rotary {
 public:
  explicit Rotary(const RotaryPositions& positions);

  int64_t width() const { return 2 * std::ssize(frequencies_.front()); }
  /// `rows` as the functions below take them: in place of its sample, a segment names the
  /// frequencies that it uses. `lengths` are the whole samples'.
  std::vector<Segment> locate(Rows rows, std::span<const int64_t> lengths) const;

  struct Angles {
    at::Tensor cos;  // [rows, width() / 2]
    at::Tensor sin;
  };
  /// For at least one row, on the device of `like`.
  Angles angles(Rows rows, const at::Tensor& like) const;

  /// Rotates the first columns of heads [rows, heads, any width] in place.
  void operator()(const at::Tensor& heads, Rows rows, bool inverse) const;

 private:
  void grow_table(int64_t positions, const at::TensorOptions& options) const;

  std::vector<std::vector<float>> frequencies_;  // LongRoPE has a second set
  int64_t short_positions_;
  float amplitude_;
  mutable Angles table_;  // by set, then by position
  // Most microbatches have the rows of the one before.
  mutable std::vector<Segment> last_rows_;
  mutable Angles last_angles_;
};

/// T5's bias on attention scores, in the by-distance form that ops::attention takes.
class RelativeBias {
 public:
  RelativeBias(const LayerWeights& weights, const RelativeBiasSpec& spec);

  /// For positions below `reach`.
  Variable operator()(Pass& pass, int64_t reach) const;

 private:
  Weight table_;
  bool bidirectional_;
  int64_t buckets_a_side_;
  std::vector<int64_t> bucket_by_distance_;  // the last serves every greater distance
};

}  // namespace actorpp::nn
