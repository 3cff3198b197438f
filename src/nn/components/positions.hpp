#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "nn/pass.hpp"

namespace actorpp::nn {

/// Rotary positions. The angles round as transformers' float32 ones do.
class Rotary {
 public:
  Rotary(const RotaryPositions& positions, int64_t head_width);

  struct Angles {
    at::Tensor cos;  // [rows, head width / 2]
    at::Tensor sin;
  };
  /// For at least one row, on the device of `like`.
  Angles angles(Rows rows, const at::Tensor& like) const;

  /// Rotates heads [rows, heads, width] in place.
  void operator()(const at::Tensor& heads, Rows rows, bool inverse) const;

 private:
  void grow_table(int64_t positions, const at::TensorOptions& options) const;

  std::vector<float> frequencies_;
  mutable Angles table_;  // by position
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
