#include <ATen/ops/tensor.h>

#include "ops/cuda/attention.hpp"
#include "ops/cuda/dropout.hpp"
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

at::Tensor exact(const at::Tensor& x) { return x.defined() ? wide(x.cpu()) : x; }

const bool without_gpu = std::getenv("TRANSPORT") == nullptr;

void check_attention(const AttentionCase& given, at::ScalarType type, int64_t block_scores) {
  const double tolerance = type == at::kFloat ? 1e-5 : 2e-2;
  const auto each = [](const AttentionOperands& x, const auto& change) {
    return AttentionOperands{change(x.query), change(x.key), change(x.value),
                             x.bias.defined() ? change(x.bias) : x.bias};
  };
  // With the views' strides and offsets, which the kernels may not take as they are.
  const AttentionOperands ours = each(given.operands(1), [&](const at::Tensor& x) {
    const at::Tensor all = x.as_strided({static_cast<int64_t>(x.storage().nbytes() / 4)}, {1}, 0);
    return placed(all, type).as_strided(x.sizes(), x.strides(), x.storage_offset());
  });
  const AttentionOperands theirs = each(ours, exact);
  REQUIRE(cuda::takes_attention(ours));

  const Attended attended = cuda::attention(ours, given.shape, block_scores);
  const Attended expected = reference::attention(theirs, given.shape);
  CHECK(error(attended.output.cpu(), expected.output) < tolerance);
  CHECK(error(attended.statistics.cpu(), expected.statistics) < tolerance);

  const auto unwritten = [](const at::Tensor& x) { return x.new_empty(x.sizes()); };
  const at::Tensor gradient = placed(normal(expected.output.sizes(), 5), type);
  const AttentionOperands of_ours = each(ours, unwritten);
  const AttentionOperands of_theirs = each(theirs, unwritten);
  cuda::attention_backward(gradient, ours, attended, given.shape, of_ours, block_scores);
  reference::attention_backward(exact(gradient), theirs, expected, given.shape, of_theirs);
  CHECK(error(of_ours.query.cpu(), of_theirs.query) < tolerance);
  CHECK(error(of_ours.key.cpu(), of_theirs.key) < tolerance);
  CHECK(error(of_ours.value.cpu(), of_theirs.value) < tolerance);
  if (given.biased) CHECK(error(of_ours.bias.cpu(), of_theirs.bias) < tolerance);
}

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

TEST_CASE("dropout on a GPU keeps just the elements that the CPU keeps") {
  const std::vector<int64_t> lengths = {70, 0, 1, 300};
  const at::Tensor x = normal({371, 129}, 1);
  for (const double probability : {1e-9, 0.1, 0.5, 0.93, 1.0}) {
    CAPTURE(probability);
    const Dropout mask{probability, {random_key({1}), 0, 7, ~uint64_t{5}}};
    CHECK(cuda::dropout(placed(x), lengths, mask).cpu().equal(dropout(x, lengths, mask)));
  }
}

TEST_CASE("the loss in blocks of rows matches the reference") {
  constexpr int64_t block = 3 * 50 + 7;  // the last has one row
  const at::Tensor logits = normal({7, 50}, 1);
  const at::Tensor targets = at::tensor({0, 49, 3, 3, 20, 7, 41}, at::kLong);
  const at::Tensor ours = placed(logits);
  const at::Tensor theirs = exact(logits);
  CHECK(error(cuda::cross_entropy(ours, placed(targets, at::kLong), 0.5, block).cpu(),
              reference::cross_entropy(theirs, targets, 0.5)) < 1e-5);
  CHECK(error(ours.cpu(), theirs) < 1e-5);

  const at::Tensor halves = placed(logits);
  const at::Tensor sums = cuda::log_sum_exp(halves, block);
  cuda::exponentiate(halves, sums, 0.5, block);
  CHECK(error(sums.cpu(), exact(logits).logsumexp(1)) < 1e-5);
  CHECK(error(halves.cpu(), exact(logits).softmax(1).mul(0.5)) < 1e-5);
}

TEST_CASE("fused attention matches the reference" * doctest::skip(without_gpu)) {
  const AttentionShape shapes[] = {
      {{130, 1, 17}, {130, 1, 17}, true, 0.2},
      {{32, 32}, {32, 32}, true, 0.2},  // needs no padding
      {{5, 40}, {33, 7}, false, 0.2},   // to an encoder's output
      {{1}, {20}, true, 0.2},           // decoding
      {{3, 4}, {20, 9}, true, 0.2},
      {{0, 9, 0, 2, 3}, {1, 10, 0, 2, 0}, false, 0.2},  // a ring with short samples
      {{0, 0}, {1, 0}, false, 0.2},
  };
  for (int index = 0; index < std::ssize(shapes); ++index) {
    for (const at::ScalarType type : {at::kFloat, at::kBFloat16}) {
      CAPTURE(index);
      CAPTURE(type);
      AttentionShape shape = shapes[index];
      for (const int64_t width : {5, 32, 264}) {
        CAPTURE(width);
        check_attention({shape, 4, 2, width}, type, actorpp::attention_block_scores);
      }
      for (const int64_t length : shape.query_lengths) {
        shape.dropout.keys.push_back(random_key({shape.dropout.keys.size()}));
        shape.whole_query_lengths.push_back(2 * length);
      }
      for (const auto& [probability, biased] : {std::pair(0.3, false), {0.0, true}, {0.3, true}}) {
        shape.dropout.probability = probability;
        for (const int64_t block_scores : {actorpp::attention_block_scores, int64_t{3000}}) {
          CAPTURE(probability);
          CAPTURE(block_scores);
          check_attention({shape, 4, index % 2 == 0 ? 2 : 4, index % 2 == 0 ? 5 : 16, biased}, type,
                          block_scores);
        }
      }
    }
  }
}
