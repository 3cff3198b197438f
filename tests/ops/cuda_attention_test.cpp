#include "tests/ops/gpu_support.hpp"

using namespace actorpp::ops;
using namespace actorpp::ops::testing;

namespace {

void check_attention(const AttentionCase& given, at::ScalarType type) {
  const double tolerance = type == at::kFloat ? 1e-5 : type == at::kHalf ? 2.5e-3 : 2e-2;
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

  const Attended attended = attention(ours, given.shape);
  const Attended expected = reference::attention(theirs, given.shape);
  CHECK(error(attended.output.cpu(), expected.output) < tolerance);
  CHECK(error(attended.statistics.cpu(), expected.statistics) < tolerance);

  const auto unwritten = [](const at::Tensor& x) { return x.new_empty(x.sizes()); };
  const at::Tensor gradient = placed(normal(expected.output.sizes(), 5), type);
  const AttentionOperands of_ours = each(ours, unwritten);
  const AttentionOperands of_theirs = each(theirs, unwritten);
  attention_backward(gradient, ours, attended, given.shape, of_ours);
  reference::attention_backward(exact(gradient), theirs, expected, given.shape, of_theirs);
  CHECK(error(of_ours.query.cpu(), of_theirs.query) < tolerance);
  CHECK(error(of_ours.key.cpu(), of_theirs.key) < tolerance);
  CHECK(error(of_ours.value.cpu(), of_theirs.value) < tolerance);
  if (given.biased) CHECK(error(of_ours.bias.cpu(), of_theirs.bias) < tolerance);
}

}  // namespace

TEST_CASE("fused attention matches the reference" * doctest::skip(without_gpu)) {
  const AttentionShape shapes[] = {
      {{130, 1, 17}, {130, 1, 17}, true, 0.2},
      {{32, 32}, {32, 32}, true, 0.2},      // needs no padding
      {{128, 128}, {128, 128}, true, 0.2},  // for cuDNN
      {{128}, {256}, false, 0.2},
      {{5, 40}, {33, 7}, false, 0.2},  // to an encoder's output
      {{1}, {20}, true, 0.2},          // decoding
      {{3, 4}, {20, 9}, true, 0.2},
      {{0, 9, 0, 2, 3}, {1, 10, 0, 2, 0}, false, 0.2},  // a ring with short samples
      {{0, 0}, {1, 0}, false, 0.2},
      {{140, 3}, {140, 3}, true, 0.2, {}, {}, /*window=*/9},
      {{128}, {128}, true, 0.2, {}, {}, /*window=*/70},  // not for cuDNN
      {{1, 4}, {90, 9}, true, 0.2, {}, {}, /*window=*/5},
  };
  for (int index = 0; index < std::ssize(shapes); ++index) {
    for (const at::ScalarType type : {at::kFloat, at::kBFloat16, at::kHalf}) {
      CAPTURE(index);
      CAPTURE(type);
      AttentionShape shape = shapes[index];
      for (const int64_t width : {5, 32, 264}) {
        CAPTURE(width);
        check_attention({shape, 4, 2, width}, type);
      }
      for (const int64_t length : shape.query_lengths) {
        shape.dropout.keys.push_back(random_key({shape.dropout.keys.size()}));
        shape.whole_query_lengths.push_back(2 * length);
      }
      for (const auto& [probability, biased] : {std::pair(0.3, false), {0.0, true}, {0.3, true}}) {
        shape.dropout.probability = probability;
        CAPTURE(probability);
        const int64_t width = std::array{72, 16, 5}[index % 3];  // the first takes two tiles
        check_attention({shape, 4, index % 2 == 0 ? 2 : 4, width, biased}, type);
      }
    }
  }
}
