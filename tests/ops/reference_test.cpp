// The references, against ATen's own operations and against finite differences.
#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/_fused_sgd.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/rms_norm.h>
#include <ATen/ops/scaled_dot_product_attention.h>

#include <functional>

#include "tests/ops/support.hpp"

namespace actorpp::ops::testing {
namespace {

/// Moves `input` in a random direction, and compares the change in sum(forward() * arrived).
void check_slope(const std::function<at::Tensor()>& forward, const at::Tensor& arrived,
                 const at::Tensor& input, const at::Tensor& gradient) {
  constexpr double step = 1e-6;
  const at::Tensor direction = wide(normal(input.sizes(), 99));
  const auto moved_by = [&](double distance) {
    input.add_(direction, distance);
    const auto value = forward().mul(arrived).sum().item<double>();
    input.sub_(direction, distance);
    return value;
  };
  const double measured = (moved_by(step) - moved_by(-step)) / (2 * step);
  REQUIRE(std::abs(measured) > 1e-3);
  CHECK(gradient.mul(direction).sum().item<double>() == doctest::Approx(measured).epsilon(1e-7));
}

TEST_CASE("the reference norms match ATen's, and their gradients match finite differences") {
  const at::Tensor x = wide(normal({5, 7}, 1)).add(0.5);
  const at::Tensor weight = wide(normal({7}, 2));
  const at::Tensor bias = wide(normal({7}, 3));
  const at::Tensor arrived = wide(normal({5, 7}, 4));
  const at::Tensor residual = wide(normal({5, 7}, 5));
  for (const NormKind kind : {NormKind::RootMeanSquare, NormKind::Layer}) {
    const bool layer = kind == NormKind::Layer;
    const auto forward = [&] {
      return layer ? at::layer_norm(x, {7}, weight, bias, 0.1) : at::rms_norm(x, {7}, weight, 0.1);
    };
    const Normalized result = norm(kind, x, weight, layer ? bias : at::Tensor(), 0.1);
    CHECK(error(result.output, forward()) < 1e-12);
    const NormGradients of = norm_backward(kind, arrived, x, weight, result.statistics, residual);
    check_slope(forward, arrived, x, of.input.sub(residual));
    check_slope(forward, arrived, weight, of.weight);
    if (layer) check_slope(forward, arrived, bias, of.bias);
  }
}

TEST_CASE("the reference activations' gradients match finite differences") {
  const at::Tensor x = wide(normal({5, 6}, 1));
  for (const Activation function : activations) {
    for (const bool gated : {false, true}) {
      const at::Tensor arrived = wide(normal({5, gated ? 3 : 6}, 2));
      check_slope([&] { return activate(function, gated, x); }, arrived, x,
                  activate_backward(function, gated, arrived, x));
    }
  }
}

TEST_CASE("the reference rotation turns left toward right, and its inverse is its gradient") {
  const at::Tensor x = wide(normal({3, 2, 4}, 1));
  const at::Tensor arrived = wide(normal({3, 2, 4}, 2));
  const at::Tensor angles = wide(normal({3, 2}, 3));
  const auto rotated = [&](const at::Tensor& input, bool inverse) {
    at::Tensor copy = input.clone();
    rotate(copy, angles.cos(), angles.sin(), inverse);
    return copy;
  };
  const auto in = x.accessor<double, 3>();
  const auto angle = angles[2][1].item<double>();
  CHECK(rotated(x, false)[2][1][3].item<double>() ==
        doctest::Approx(in[2][1][3] * std::cos(angle) + in[2][1][1] * std::sin(angle)));
  check_slope([&] { return rotated(x, false); }, arrived, x, rotated(arrived, true));
}

TEST_CASE("the reference cross-entropy matches ATen's, and leaves the scaled gradient") {
  const at::Tensor logits = wide(normal({4, 9}, 1, 3));
  const at::Tensor targets = normal({4, 9}, 2).argmax(1);
  const auto forward = [&] {
    return at::cross_entropy_loss(logits, targets, {}, at::Reduction::Sum);
  };
  const at::Tensor gradient = logits.clone();
  CHECK(error(cross_entropy(gradient, targets, 0.25), forward()) < 1e-12);
  check_slope(forward, logits.new_full({}, 0.25), logits, gradient);
}

TEST_CASE("the reference attention matches ATen's, with its queries at the last positions") {
  const AttentionCase test{{{2, 3}, {2, 5}, true, 0.3}, 4, 2, 6, true};
  const AttentionOperands operands = wide(test.operands(1));
  const at::Tensor mask = operands.bias.new_full({4, 3, 5}, -INFINITY);
  for (int query = 0; query < 3; ++query) {
    for (int key = 0; key <= 2 + query; ++key) {
      mask.select(1, query).select(1, key).copy_(operands.bias.select(1, key - (2 + query) + 4));
    }
  }
  const auto second = [](const at::Tensor& x) { return x.slice(0, 2).transpose(0, 1); };
  const at::Tensor expected =
      at::scaled_dot_product_attention(second(operands.query), second(operands.key),
                                       second(operands.value), mask, 0, false, 0.3, true);
  CHECK(error(attention(operands, test.shape).output.slice(0, 2),
              expected.transpose(0, 1).flatten(1)) < 1e-12);
}

TEST_CASE("in a window, a query attends as if the keys before it were not there") {
  const AttentionCase test{{{6}, {9}, true, 0.3, {}, {}, /*window=*/5}, 4, 2, 6};
  const AttentionOperands x = wide(test.operands(1));
  const at::Tensor all = attention(x, test.shape).output;
  for (int64_t query = 0; query < 6; ++query) {
    const auto seen = [&](const at::Tensor& rows) {
      return rows.slice(0, std::max<int64_t>(query - 1, 0), query + 4);
    };
    const AttentionOperands alone{x.query.narrow(0, query, 1), seen(x.key), seen(x.value)};
    CHECK(error(attention(alone, {{1}, {alone.key.size(0)}, false, 0.3}).output[0], all[query]) <
          1e-12);
  }
}

TEST_CASE("the reference attention's gradients match finite differences") {
  for (const AttentionCase& test :
       {AttentionCase{{{3, 0, 4}, {3, 0, 6}, true, 0.4, {0.3, {7, 8, 9}}}, 4, 2, 5, true},
        AttentionCase{{{5, 2, 0}, {3, 0, 2}, false, 1}, 2, 2, 3, true}}) {
    const AttentionOperands operands = wide(test.operands(1));
    const AttentionOperands of = wide(test.operands(4));
    const Attended attended = attention(operands, test.shape);
    const at::Tensor arrived = wide(normal(attended.output.sizes(), 7));
    attention_backward(arrived, operands, attended, test.shape, of);
    const auto forward = [&] { return attention(operands, test.shape).output; };
    check_slope(forward, arrived, operands.query, of.query);
    check_slope(forward, arrived, operands.key, of.key);
    check_slope(forward, arrived, operands.value, of.value);
    check_slope(forward, arrived, operands.bias, of.bias);
  }
}

TEST_CASE("the reference optimizers match the ones behind torch.optim") {
  const UpdateRule rule{.lr = 0.05, .weight_decay = 0.1, .gradient_scale = 0.5};
  const at::Tensor start = wide(normal({20}, 1));
  const auto zeros = [&] { return start.new_zeros({20}); };
  const std::vector<at::Tensor> ours{start.clone(), zeros(), zeros(), start.clone(), zeros()};
  const std::vector<at::Tensor> theirs{start.clone(), zeros(), zeros(), start.clone(), zeros()};
  for (int64_t update = 1; update <= 3; ++update) {
    const at::Tensor gradient = wide(normal({20}, 1 + update));
    const at::Tensor for_adam = gradient.clone();
    const at::Tensor for_sgd = gradient.clone();
    adamw(ours[0], for_adam, ours[1], ours[2], rule, {0.8, 0.9, 0.01, update});
    sgd(ours[3], for_sgd, ours[4], rule, 0.7);
    CHECK_FALSE(for_adam.any().item<bool>());
    CHECK_FALSE(for_sgd.any().item<bool>());

    at::_fused_adamw_({theirs[0]}, {gradient.mul(0.5)}, {theirs[1]}, {theirs[2]}, {},
                      {start.new_full({}, update, at::kFloat)}, 0.05, 0.8, 0.9, 0.1, 0.01, false,
                      false);
    at::_fused_sgd_({theirs[3]}, {gradient.mul(0.5)}, {theirs[4]}, 0.1, 0.7, 0.05, 0, false, false,
                    update == 1);
    for (size_t index = 0; index < ours.size(); ++index)
      CHECK(error(ours[index], theirs[index]) < 1e-12);
  }
}

TEST_CASE("random fills have the right moments, and no likeness between keys, rows or neighbours") {
  constexpr int64_t count = 1 << 19;
  const double noise = 5 / std::sqrt(count);
  const auto mean = [](const at::Tensor& x) { return x.mean().item<double>(); };
  const at::Tensor x = wide(normal({count}, 1));
  CHECK(std::abs(mean(x)) < noise);
  CHECK(std::abs(mean(x.square()) - 1) < 1.5 * noise);
  CHECK(std::abs(mean(x.pow(4)) - 3) < 10 * noise);
  CHECK(std::abs(mean(x.mul(normal({count}, 2)))) < noise);
  for (const int64_t shift : {1, 16, 4096}) CHECK(std::abs(mean(x.mul(x.roll(shift)))) < noise);

  fill_uniform(x, random_key(1, "weight"), 3);
  CHECK(x.abs().max().item<double>() < 3);
  CHECK(std::abs(mean(x)) < 2 * noise);
  CHECK(std::abs(mean(x.square()) - 3) < 3 * noise);
  CHECK(random_key(1, "a") != random_key(1, "b"));
  CHECK(random_key(1, "a") != random_key(2, "a"));
  CHECK(random_key({1, 2}) != random_key({2, 1}));
}

TEST_CASE("a sequence's dropout keeps the mean, and ignores what it is packed with") {
  const at::Tensor ones = wide(at::empty({300, 200}).fill_(1));
  const uint64_t key = random_key({1});
  const at::Tensor packed =
      dropout(ones, std::vector<int64_t>{100, 200}, {0.25, {random_key({2}), key}});
  CHECK(packed.slice(0, 100).equal(
      dropout(ones.slice(0, 100), std::vector<int64_t>{200}, {0.25, {key}})));
  CHECK_FALSE(packed.slice(0, 0, 100).equal(packed.slice(0, 100, 200)));
  CHECK(std::abs(packed.mean().item<double>() - 1) < 0.01);
  CHECK(packed.max().item<double>() == doctest::Approx(1 / 0.75));
  CHECK_FALSE(dropout(ones, std::vector<int64_t>{300}, {1, {key}}).any().item<bool>());
}

}  // namespace
}  // namespace actorpp::ops::testing
