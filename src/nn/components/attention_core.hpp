#pragma once

#include <optional>

#include "nn/components/positions.hpp"
#include "nn/pass.hpp"

namespace actorpp::nn {

/// Attention between its projections. A row of `queries` starts with its query heads, and a row of
/// `keys_values` ends with its key heads, then its value heads. The two may be one variable.
struct AttentionCore {
  Range heads;  // this worker's query heads
  int64_t key_heads = 0;
  int64_t width = 0;
  bool causal = true;
  double scale = 1;
  double dropout = 0;
  int64_t window = 0;
  std::optional<Rotary> rotary;
  Weight sinks;

  /// Rotates the first `count` heads of x in place. The backward of `attend` undoes that.
  void rotate(Pass& pass, const Variable& x, int64_t count) const;
  /// Rotates and attends, over the whole context group if there is one.
  Variable to_itself(Pass& pass, const Variable& fused, const Variable& bias = {}) const;
  Variable attend(Pass& pass, const Variable& queries, const Variable& keys_values,
                  const Variable& bias = {}) const;

 private:
  at::Tensor heads_in(const at::Tensor& rows, int64_t first, int64_t count) const;
  ops::AttentionOperands operands(const at::Tensor& queries, const at::Tensor& keys_values,
                                  const at::Tensor& bias) const;
  ops::AttentionShape shape_of(Pass& pass, Rows queries, Rows keys) const;
  std::vector<Segment> locate(Pass& pass, Rows rows) const;
  void rotate_back(const at::Tensor& fused, Rows located) const;
  void learn_sinks(Tape& tape, const at::Tensor& gradient) const;
  Variable attend_over_context(Pass& pass, const Variable& fused) const;
};

/// Adds `rows` to what a decode cache holds in `buffer`, and returns those that they may attend to:
/// all so far, or the last of them under a `window`.
at::Tensor append_to_cache(at::Tensor& buffer, int64_t position, const at::Tensor& rows,
                           int64_t window = 0);

}  // namespace actorpp::nn
