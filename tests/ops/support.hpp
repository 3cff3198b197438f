#pragma once

#include <ATen/ops/empty.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include "ops/cpu/tuned.hpp"
#include "ops/reference/reference.hpp"
#include "tests/support/tensor_test.hpp"

namespace actorpp::ops::testing {

inline at::Tensor normal(at::IntArrayRef sizes, uint64_t seed, double deviation = 1) {
  at::Tensor x = at::empty(sizes);
  fill_normal(x, random_key({seed}), deviation);
  return x;
}

/// A copy in float64, in which the references are exact enough to judge by.
inline at::Tensor wide(const at::Tensor& x) {
  return x.defined() ? x.to(at::kDouble, /*non_blocking=*/false, /*copy=*/true) : x;
}

inline AttentionOperands wide(const AttentionOperands& x) {
  return {wide(x.query), wide(x.key), wide(x.value), wide(x.bias)};
}

/// The largest difference, as a share of the largest expected value or of 1. NaN passes no limit.
inline double error(const at::Tensor& actual, const at::Tensor& expected) {
  REQUIRE(actual.sizes() == expected.sizes());
  if (expected.numel() == 0) return 0;
  return wide(actual).sub(expected).abs().max().item<double>() /
         std::max(expected.abs().max().item<double>(), 1.0);
}

inline bool all_finite(const at::Tensor& x) { return x.isfinite().all().item<bool>(); }

template <class Test>
void on_every_instruction_set(const Test& test) {
  for (const cpu::Kernels* kernels : cpu::supported_kernels()) {
    CAPTURE(kernels->lanes);
    test(*kernels);
  }
}

inline constexpr Activation activations[] = {Activation::Silu, Activation::Relu,
                                             Activation::GeluTanh, Activation::GeluErf};

struct AttentionCase {
  AttentionShape shape;
  int64_t heads;
  int64_t key_heads;
  int64_t width;
  bool biased = false;

  /// Strided views, as of a fused projection.
  AttentionOperands operands(uint64_t seed) const {
    int64_t queries = 0;
    int64_t keys = 0;
    int64_t reach = 1;
    for (size_t index = 0; index < shape.key_lengths.size(); ++index) {
      queries += shape.query_lengths[index];
      keys += shape.key_lengths[index];
      reach = std::max({reach, shape.query_lengths[index], shape.key_lengths[index]});
    }
    const auto pair = normal({keys, 2 * key_heads, width}, seed).chunk(2, 1);
    return {
        normal({queries, heads + 1, width + 1}, seed + 1).narrow(1, 1, heads).narrow(2, 0, width),
        pair[0], pair[1], biased ? normal({heads, 2 * reach - 1}, seed + 2) : at::Tensor()};
  }
};

}  // namespace actorpp::ops::testing
