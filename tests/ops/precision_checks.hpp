#pragma once

#include <ATen/ops/arange.h>

#include <limits>

#include "tests/ops/support.hpp"

// Checks that the CPU's operations and a GPU's must both pass.
namespace actorpp::ops::testing {

/// The loss scale relies on an infinity anywhere in a backward reaching the gradient norm.
inline void check_overflows(at::Device device) {
  const auto placed = [&](const at::Tensor& x) { return x.to(device, at::kHalf); };
  const at::Tensor x = placed(normal({8, 16}, 1));
  const at::Tensor large = x.sign().mul(6e4);
  CHECK_FALSE(all_finite(ops::matmul(large, x.t())));
  CHECK_FALSE(all_finite(ops::matmul(x, x.t().mul(100), large.narrow(1, 0, 8).abs().add(5e3))));
  CHECK_FALSE(all_finite(activate(Activation::Silu, true, large)));
  const at::Tensor logits = x.clone();
  CHECK(all_finite(cross_entropy(logits, at::arange(8).to(device), 1e6)));
  CHECK_FALSE(all_finite(logits));
  const at::Tensor sum = x.new_zeros({16, 16}, at::kFloat);
  matmul_into(sum, large.t(), large, sum);
  CHECK(sum[0][0].item<double>() == doctest::Approx(8 * 6e4 * 6e4));

  const at::Tensor spoiled = x.clone();
  spoiled[5][3].fill_(std::numeric_limits<double>::infinity());
  matmul_into(sum, spoiled.t(), x, sum);
  CHECK_FALSE(all_finite(sum_of_squares(sum.flatten())));
  for (const NormKind kind : {NormKind::Layer, NormKind::RootMeanSquare}) {
    CHECK_FALSE(all_finite(norm(kind, spoiled, x[0], {}, 1e-5).output));
    const NormGradients of =
        norm_backward(kind, spoiled, x, x[0], norm(kind, x, x[0], {}, 1e-5).statistics, {});
    CHECK_FALSE(all_finite(of.input));
    CHECK_FALSE(all_finite(of.weight));
  }
  for (const Activation function : activations) {
    CHECK_FALSE(all_finite(activate(function, false, spoiled)));
    CHECK_FALSE(all_finite(activate_backward(function, false, spoiled, x.abs())));
  }
  const auto heads = [](const at::Tensor& rows) { return rows.view({8, 2, 8}); };
  for (const at::Tensor& bias : {at::Tensor(), placed(normal({2, 15}, 2))}) {
    const AttentionShape shape{{8}, {8}, true, 0.3};
    const AttentionOperands given{heads(x), heads(x), heads(x), bias};
    CHECK_FALSE(all_finite(attention({heads(x), heads(x), heads(spoiled), bias}, shape).output));
    const AttentionOperands of{heads(x.clone()), heads(x.clone()), heads(x.clone())};
    attention_backward(spoiled, given, attention(given, shape), shape, of);
    for (const at::Tensor& gradient : {of.query, of.key, of.value})
      CHECK_FALSE(all_finite(gradient));
  }
}

/// What fp8 keeps of x, one block at a time, in float64.
inline at::Tensor kept_by_blocks(const at::Tensor& x, int64_t block_rows, at::ScalarType type) {
  const double limit = type == at::kFloat8_e5m2 ? 57344 : 448;
  at::Tensor kept = wide(x.cpu());
  for (const at::Tensor& rows : kept.split(block_rows, 0)) {
    for (const at::Tensor& block : rows.split(128, 1)) {
      const double scale =
          std::exp2(std::ceil(std::log2(block.abs().max().item<double>() / limit)));
      block.copy_(block.div(scale).to(type)).mul_(scale);
    }
  }
  return kept;
}

/// A linear's three products, with sides that end in part of a block. `bound` is for sums in fp32.
inline void check_blockwise(at::Device device, double bound) {
  const auto drawn = [&](int64_t rows, int64_t columns, uint64_t seed) {
    // Rows and columns differ so much that another block's scale would flush or saturate some.
    const at::Tensor sizes =
        normal({rows, 1}, seed + 1, 3).add(normal({columns}, seed + 2, 3)).exp2();
    return normal({rows, columns}, seed).mul(sizes).to(device, at::kBFloat16);
  };
  const auto cast = [](const at::Tensor& x, int64_t block_rows, at::ScalarType type) {
    const Fp8Matrix both =
        cast_to_fp8(x, {.type = type, .transposed = true, .block_rows = block_rows});
    const std::array kept = {kept_by_blocks(x, block_rows, type),
                             kept_by_blocks(x.t(), block_rows, type)};
    for (const auto& [found, expected] :
         {std::pair(both.plain, kept[0]), {both.transposed, kept[1]}}) {
      const at::Tensor numbers = dequantize(found, at::kDouble).cpu();
      CHECK(numbers.narrow(0, 0, expected.size(0)).narrow(1, 0, expected.size(1)).equal(expected));
      CHECK(numbers.count_nonzero().equal(expected.count_nonzero()));
    }
    return std::pair(both, kept);
  };
  // Each element is judged by the size of its own terms.
  const auto close = [](const at::Tensor& found, const at::Tensor& a, const at::Tensor& b,
                        const at::Tensor& addend, double share) {
    const at::Tensor allowed = addend.abs().addmm(a.abs(), b.abs().t()).mul(share);
    CHECK(found.cpu().sub(addend.addmm(a, b.t())).abs().le(allowed).all().item<bool>());
  };
  const int64_t sides[][3] = {{1, 16, 32}, {144, 656, 128}, {133, 136, 267}};
  for (const auto& side : sides) {
    const int64_t tokens = side[0];
    INFO(tokens, " x ", side[1], " x ", side[2]);
    const auto [input, kept_input] = cast(drawn(tokens, side[1], 10), 1, at::kFloat8_e4m3fn);
    const auto [weight, kept_weight] = cast(drawn(side[2], side[1], 20), 128, at::kFloat8_e4m3fn);
    const auto [gradient, kept_gradient] = cast(drawn(tokens, side[2], 30), 1, at::kFloat8_e5m2);

    const at::Tensor bias = drawn(1, side[2], 40)[0];
    close(scaled_product({tokens, side[2]}, at::kBFloat16, input.plain, weight.plain, bias, true),
          kept_input[0], kept_weight[0], wide(bias.cpu()), 0x1p-8 + bound);
    const at::Tensor earlier = drawn(tokens, side[1], 50);
    close(
        scaled_product(earlier.sizes(), at::kBFloat16, gradient.plain, weight.transposed, earlier),
        kept_gradient[0], kept_weight[1], wide(earlier.cpu()), 0x1p-8 + bound);
    const at::Tensor sum = drawn(side[2], side[1], 60).to(at::kFloat);
    const at::Tensor before = wide(sum.cpu());
    scaled_product_into(sum, gradient.transposed, input.transposed, sum);
    close(sum, kept_gradient[1], kept_input[1], before, bound);
  }
  for (const double poison : {INFINITY, NAN}) {
    const at::Tensor x = drawn(3, 16, 1);
    x[1][2].fill_(poison);
    const Fp8Matrix both = cast_to_fp8(x, {.transposed = true, .block_rows = 1});
    for (const Scaled& each : {both.plain, both.transposed})
      CHECK_FALSE(all_finite(dequantize(each, at::kFloat)));
  }
}

}  // namespace actorpp::ops::testing
