#include "ops/cuda/fused.hpp"
#include "tests/support/ranks.hpp"
// Last, for doctest's sake.
#include "tests/ops/support.hpp"

// On a GPU where the test program has one. Else the CPU runs those of ATen's calls that it has.
using namespace actorpp::ops;
using namespace actorpp::ops::testing;

namespace {

at::Tensor placed(const at::Tensor& x, at::ScalarType type = at::kFloat) {
  return x.to(actorpp::testing::device_of_rank(0), type, /*non_blocking=*/false, /*copy=*/true);
}

at::Tensor exact(const at::Tensor& x) { return wide(x.cpu()); }

}  // namespace

TEST_CASE("fused norms match the reference") {
  for (const NormKind kind : {NormKind::Layer, NormKind::RootMeanSquare}) {
    const at::Tensor x = placed(normal({33, 70}, 1));
    const at::Tensor gradient = placed(normal({70, 33}, 2)).t();
    const at::Tensor weight = placed(normal({71}, 3)).narrow(0, 1, 70);  // as in a bucket
    const at::Tensor bias = kind == NormKind::Layer ? placed(normal({70}, 4)) : at::Tensor();
    const Normalized ours = cuda::norm(kind, x, weight, bias, 1e-5);
    const Normalized theirs =
        reference::norm(kind, exact(x), exact(weight), bias.defined() ? exact(bias) : bias, 1e-5);
    CHECK(error(ours.output.cpu(), theirs.output) < 1e-5);
    CHECK(error(ours.statistics.cpu(), theirs.statistics) < 1e-5);
    if (kind == NormKind::RootMeanSquare && x.is_cpu()) continue;

    const NormGradients got = cuda::norm_backward(kind, gradient, x, weight, ours.statistics, x);
    const NormGradients expected = reference::norm_backward(
        kind, exact(gradient), exact(x), exact(weight), theirs.statistics, exact(x));
    CHECK(error(got.input.cpu(), expected.input) < 1e-5);
    CHECK(error(got.weight.cpu(), expected.weight) < 1e-5);
    if (bias.defined()) CHECK(error(got.bias.cpu(), expected.bias) < 1e-5);
  }
}

TEST_CASE("fused AdamW and the fused sum of squares match the reference") {
  const auto state = [](auto place) {
    return std::vector{place(normal({1001}, 1)), place(normal({1001}, 2)), place(normal({1001}, 3)),
                       place(normal({1001}, 4).square())};
  };
  for (const double scale : {1.0, 0.3}) {
    const auto ours = state([](const at::Tensor& x) { return placed(x); });
    const auto theirs = state(exact);
    CHECK(error(cuda::sum_of_squares(ours[1]).cpu(), reference::sum_of_squares(theirs[1])) < 1e-5);
    cuda::adamw(ours[0], ours[1], ours[2], ours[3], {0.1, 0.2, scale}, {0.9, 0.99, 1e-3, 3});
    reference::adamw(theirs[0], theirs[1], theirs[2], theirs[3], {0.1, 0.2, scale},
                     {0.9, 0.99, 1e-3, 3});
    for (size_t index = 0; index < ours.size(); ++index) {
      CHECK(error(ours[index].cpu(), theirs[index]) < 1e-5);
    }
  }
}

TEST_CASE("attention in bf16 matches the reference, with grouped heads and ragged lengths") {
  const AttentionShape shapes[] = {{{130, 1, 17}, {130, 1, 17}, true, 0.2},
                                   {{5, 40}, {33, 7}, false, 0.2},
                                   {{3}, {20}, true, 0.2}};
  for (const AttentionShape& shape : shapes) {
    const AttentionOperands plain = AttentionCase{shape, 4, 2, 32}.operands(1);
    const auto rounded = [](const at::Tensor& x) { return placed(x.contiguous(), at::kBFloat16); };
    const auto like = [](const AttentionOperands& x) {
      return AttentionOperands{x.query.clone(), x.key.clone(), x.value.clone()};
    };
    const AttentionOperands ours{rounded(plain.query), rounded(plain.key), rounded(plain.value)};
    const AttentionOperands theirs{exact(ours.query), exact(ours.key), exact(ours.value)};
    CHECK(cuda::takes_attention(ours, shape) ==
          actorpp::device_of(ours.query.device()).has_flash_attention());

    const Attended attended = attention(ours, shape);
    const Attended expected = reference::attention(theirs, shape);
    CHECK(error(attended.output.cpu(), expected.output) < 2e-2);
    CHECK(error(attended.statistics.cpu(), expected.statistics) < 2e-2);

    const at::Tensor gradient = rounded(normal(expected.output.sizes(), 5));
    const AttentionOperands of_ours = like(ours);
    const AttentionOperands of_theirs = like(theirs);
    attention_backward(gradient, ours, attended, shape, of_ours);
    reference::attention_backward(exact(gradient), theirs, expected, shape, of_theirs);
    CHECK(error(of_ours.query.cpu(), of_theirs.query) < 2e-2);
    CHECK(error(of_ours.key.cpu(), of_theirs.key) < 2e-2);
    CHECK(error(of_ours.value.cpu(), of_theirs.value) < 2e-2);
  }
}
