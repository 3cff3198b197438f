#include <ATen/ATen.h>

#include <numbers>

#include "device/cuda_module.hpp"
#include "device/device.hpp"
#include "ops/cuda/kernel_table.hpp"
#include "ops/fp8.hpp"
#include "ops/softmax.hpp"
#include "tests/ops/gpu_support.hpp"
#include "tests/ops/precision_checks.hpp"

// The fused kernels on a GPU, against LibTorch's operators in float64 on the CPU.
namespace actorpp::ops::testing {
namespace {

/// A matrix in a wider buffer.
struct Window {
  int64_t rows;
  int64_t columns;
  int64_t before = 0;  // columns on either side
  int64_t after = 0;
  at::ScalarType type = at::kFloat;

  at::Tensor operator()(uint64_t seed, double deviation = 1) const {
    return placed(normal({rows, before + columns + after}, seed, deviation), type)
        .narrow(1, before, columns);
  }
  at::Tensor vector(uint64_t seed) const {
    return Window{1, columns, before, after, type}(seed)[0];
  }
  void expect_close(const at::Tensor& found, const at::Tensor& expected) const {
    const at::ScalarType in = found.scalar_type();
    CHECK(error(found.cpu(), expected) < (in == at::kBFloat16 ? 4e-3
                                          : in == at::kHalf   ? 5e-4
                                                              : 1e-5));
  }
};

template <class Test>
void on_every_window(const Test& test) {
  // Aligned, ragged, unaligned, a single element, many rows, and wider than a block's threads.
  const Window windows[] = {{5, 256},  {33, 70},   {7, 64, 1, 2},  {6, 1041, 3, 4},
                            {1, 1, 1}, {1100, 24}, {3, 9001, 0, 7}};
  for (Window window : windows) {
    for (const at::ScalarType type : {at::kFloat, at::kBFloat16, at::kHalf}) {
      window.type = type;
      INFO(window.rows, " x ", window.columns, " in ", type);
      test(window);
    }
  }
}

void check_norm(const Window& make, NormKind kind, bool adds) {
  const bool layer = kind == NormKind::Layer;
  const at::Tensor x = make(1);
  const at::Tensor other = make(2);
  const at::Tensor weight = make.vector(3);
  const at::Tensor bias = layer ? make.vector(4) : at::Tensor();
  const Normalized y =
      adds ? add_norm(kind, x, other, weight, bias, 0.01) : norm(kind, x, weight, bias, 0.01);
  if (adds) make.expect_close(y.sum, exact(x).add(exact(other)));
  const at::Tensor sum = adds ? y.sum : x;

  const at::Tensor input = exact(sum).requires_grad_();
  const at::Tensor scales = exact(weight).requires_grad_();
  const at::Tensor expected = layer ? at::layer_norm(input, make.columns, scales, exact(bias), 0.01)
                                    : at::rms_norm(input, make.columns, scales, 0.01);
  make.expect_close(y.output, expected.detach());

  const at::Tensor gradient = make(5);
  expected.backward(exact(gradient));
  const NormGradients found =
      norm_backward(kind, gradient, sum, weight, y.statistics, adds ? other : at::Tensor());
  make.expect_close(found.input, adds ? input.grad().add(exact(other)) : input.grad());
  make.expect_close(found.weight.sum(0), scales.grad());
  if (layer) make.expect_close(found.bias.sum(0), exact(gradient).sum(0));
}

bool same_bytes(const Scaled& found, const Scaled& expected) {
  return found.scale.cpu().equal(expected.scale) &&
         found.values.view(at::kByte).cpu().equal(expected.values.view(at::kByte));
}

}  // namespace

TEST_SUITE_BEGIN("fused kernels" * doctest::skip(without_gpu));

TEST_CASE("every kernel passes its own check, so those below are the ones that run") {
  for (const at::ScalarType type : {at::kFloat, at::kBFloat16, at::kHalf}) {
    for (const std::string& notice : cuda::checked_kernels(gpu(), type).notices) FAIL_CHECK(notice);
  }
  CHECK((cuda::kernels_for(placed(at::ones(1))).add_norm != reference::add_norm));
}

TEST_CASE("norms, with and without a residual") {
  on_every_window([](const Window& make) {
    for (const NormKind kind : {NormKind::Layer, NormKind::RootMeanSquare}) {
      for (const bool adds : {false, true}) check_norm(make, kind, adds);
    }
  });
}

TEST_CASE("sums of rows, and of squares") {
  on_every_window([](const Window& make) {
    const at::Tensor x = make(1);
    const at::Tensor sum = placed(normal({make.columns + 1}, 2)).narrow(0, 1, make.columns);
    const at::Tensor expected = exact(sum).add(exact(x).sum(0));
    add_rows(sum, x);
    make.expect_close(sum, expected);
    make.expect_close(sum_of_squares(x), exact(x).square().sum());
    make.expect_close(sum_of_squares(x[0]), exact(x[0]).square().sum());
    CHECK(maxima(x).max().item<double>() == exact(x).abs().max().item<double>());
  });
}

TEST_CASE("activation functions") {
  on_every_window([](const Window& make) {
    const at::Tensor x = make(1, 4);
    for (const Activation function : activations) {
      for (const bool gated : {false, true}) {
        if (gated && make.columns % 2 != 0) continue;
        const at::Tensor y = activate(function, gated, x);
        make.expect_close(y, reference::activate(function, gated, exact(x)));
        const at::Tensor gradient = make(2).narrow(1, 0, y.size(1));
        make.expect_close(activate_backward(function, gated, gradient, x),
                          reference::activate_backward(function, gated, exact(gradient), exact(x)));
      }
    }
  });
  const at::Tensor far = placed(at::tensor({-3e4F, -100.0F, 100.0F, 3e4F}).view({1, 4}));
  for (const Activation function : activations) {
    CHECK(error(activate(function, false, far).cpu(), exact(far).relu()) < 1e-6);
    CHECK(error(activate_backward(function, false, far, far).cpu(), exact(far).relu()) < 1e-6);
  }
}

TEST_CASE("rotary positions change their heads and no other") {
  for (const int64_t width : {2, 20, 64, 136}) {
    for (const at::ScalarType type : {at::kFloat, at::kBFloat16, at::kHalf}) {
      CAPTURE(width);
      const Window make{37, 5 * width, width % 3, 0, type};
      const at::Tensor angles = normal({37, width / 2}, 2);
      const at::Tensor x = make(1).unflatten(1, {5, width});
      const at::Tensor expected = exact(x);
      const bool inverse = width == 20;
      rotate(x.narrow(1, 1, 3), placed(angles.cos()), placed(angles.sin()), inverse);
      reference::rotate(expected.narrow(1, 1, 3), angles.cos(), angles.sin(), inverse);
      make.expect_close(x, expected);
    }
  }
}

TEST_CASE("dropout keeps just the elements that the CPU keeps") {
  const std::vector<int64_t> lengths = {70, 0, 1, 300};
  const at::Tensor x = normal({371, 129}, 1);
  for (const double probability : {1e-9, 0.1, 0.5, 0.93, 1.0}) {
    CAPTURE(probability);
    const Dropout mask{probability, {random_key({1}), 0, 7, ~uint64_t{5}}};
    const at::Tensor expected = dropout(x, lengths, mask);
    CHECK(dropout(placed(x), lengths, mask).cpu().equal(expected));
    CHECK(dropout(placed(x, at::kBFloat16), lengths, mask).cpu().eq(0).equal(expected.eq(0)));
  }
}

TEST_CASE("the loss, whole and over a shard of the vocabulary") {
  on_every_window([](const Window& make) {
    const at::Tensor logits = make(1, 5);
    const at::Tensor targets = at::arange(make.rows).mul(37).sub(1).remainder(make.columns);
    const at::Tensor input = exact(logits).requires_grad_();
    const at::Tensor loss = at::cross_entropy_loss(input, targets, {}, at::Reduction::Sum);
    loss.mul(0.5).backward();
    make.expect_close(cross_entropy(logits, placed(targets, at::kLong), 0.5), loss.detach());
    make.expect_close(logits, input.grad());

    const at::Tensor shard = make(1, 5);
    const at::Tensor sums = log_sum_exp(shard);
    make.expect_close(sums, input.detach().logsumexp(1));
    exponentiate(shard, sums.add(1), 0.5);
    make.expect_close(shard, input.detach().softmax(1).mul(0.5 / std::numbers::e));
  });
  for (const float poison : {NAN, INFINITY}) {
    const at::Tensor logits = placed(at::tensor({1.0F, poison, 2.0F}).view({1, 3}));
    CHECK_FALSE(all_finite(cross_entropy(logits, placed(at::zeros(1), at::kLong), 1)));
  }
}

TEST_CASE("AdamW clips, updates, zeroes the gradient and rounds") {
  on_every_window([](Window make) {
    const at::Tensor rounded = make.vector(1).clone();
    const bool rounds = std::exchange(make.type, at::kFloat) != at::kFloat;
    const std::vector ours{make.vector(1), make.vector(2), make.vector(3), make.vector(4).square()};
    std::vector<at::Tensor> theirs(ours.size());
    std::ranges::transform(ours, theirs.begin(), exact);
    adamw(ours[0], ours[1], ours[2], ours[3], {0.1, 0.2, 0.3}, {0.9, 0.99, 1e-3, 3},
          rounds ? rounded : at::Tensor());
    at::_fused_adamw_({theirs[0]}, {theirs[1].mul(0.3)}, {theirs[2]}, {theirs[3]}, {},
                      {at::full({}, 3.0)}, 0.1, 0.9, 0.99, 0.2, 1e-3, false, false);
    theirs[1].zero_();
    for (size_t index = 0; index < ours.size(); ++index)
      make.expect_close(ours[index], theirs[index]);
    if (rounds) CHECK(rounded.equal(ours[0].type_as(rounded)));
  });
}

TEST_CASE("a product adds a residual, whatever the layout of its factors") {
  for (const int64_t inner : {64, 21}) {
    for (const int layout : {0, 1, 2, 3}) {
      for (const at::ScalarType type : {at::kBFloat16, at::kHalf}) {
        const auto factor = [&](int64_t rows, int64_t columns, bool transposed) {
          return transposed ? Window{columns, rows, 0, 0, type}(1).t()
                            : Window{rows, columns, 0, 0, type}(2);
        };
        const at::Tensor a = factor(24, inner, layout % 2 == 1);
        const at::Tensor b = factor(inner, 40, layout / 2 == 1);
        const Window make{24, 40, 8, 0, type};
        make.expect_close(matmul(a, b, make(3)), exact(make(3)).addmm(exact(a), exact(b)));
      }
    }
  }
}

TEST_CASE("fp8's cast gives the CPU's bytes, and its products add to fp32") {
  if (device_of(gpu()).compute_capability() < 89) return;
  on_every_window([](const Window& make) {
    if (make.type == at::kHalf) return;  // an fp8 run's activations are in bf16
    const at::Tensor x = make(1);
    for (const at::ScalarType type : {at::kFloat8_e4m3fn, at::kFloat8_e5m2}) {
      const bool delayed =
          type == at::kFloat8_e5m2;  // with a history too low, so that it saturates
      const at::Tensor given = delayed ? placed(at::linspace(0, 0.4, 40)) : maxima(x);
      const at::Tensor observed = placed(at::full({}, 1e-3));
      const Fp8Matrix found = cast_to_fp8(x, {type, given, true, true, delayed, observed});
      const Fp8Matrix expected = cast_to_fp8(x.cpu(), {type, given.cpu(), true, true, delayed});
      CHECK(same_bytes(found.plain, expected.plain));
      CHECK(same_bytes(found.transposed, expected.transposed));
      CHECK(observed.item<double>() == exact(x).abs().max().item<double>());
    }
    if (make.columns > 300) return;
    const auto cast = [](const at::Tensor& matrix) {
      return cast_to_fp8(matrix, {at::kFloat8_e4m3fn, maxima(matrix), false, true}).transposed;
    };
    const auto value = [&](const Scaled& matrix) {
      return dequantize({matrix.values.cpu(), matrix.scale.cpu()}, at::kDouble)
          .narrow(0, 0, make.columns);
    };
    const Scaled a = cast(x);
    const Scaled b = cast(make(2, 100));
    const at::Tensor sum = placed(normal({make.columns, make.columns}, 3, 100));
    const at::Tensor expected = exact(sum).addmm(value(a), value(b).t());
    scaled_product_into(sum, a, b, sum);
    CHECK(error(sum.cpu(), expected) < 1e-3);  // the tensor cores keep about 14 bits of a sum
  });
  const at::Tensor spoiled = placed(at::tensor({1.0F, NAN}).view({1, 2}));
  const Scaled cast = cast_to_fp8(spoiled, {at::kFloat8_e4m3fn, maxima(spoiled)}).plain;
  CHECK_FALSE(all_finite(dequantize({cast.values.cpu(), cast.scale.cpu()}, at::kFloat)));
}

TEST_CASE("blockwise fp8") {
  if (!cuda_module().launcher().has_block_scales(device_of(gpu()).compute_capability())) return;
  check_blockwise(gpu(), 1e-3);  // the tensor cores keep about 14 bits of a sum
  on_every_window([](const Window& make) {
    if (make.type != at::kBFloat16) return;
    for (const int64_t block_rows : {1, 128}) {
      const bool plain = make.rows % 2 == 0;
      const Fp8Cast cast{.plain = plain, .transposed = !plain, .block_rows = block_rows};
      const auto result = plain ? &Fp8Matrix::plain : &Fp8Matrix::transposed;
      CHECK(
          same_bytes(cast_to_fp8(make(1), cast).*result, cast_to_fp8(make(1).cpu(), cast).*result));
    }
  });
}

TEST_CASE("no kernel hides an overflow of fp16") { check_overflows(gpu()); }

// It takes 4.3 GB, so that one order of threads has to do.
TEST_CASE("kernels reach elements past 2^31") {
  constexpr int64_t stride = (int64_t{1} << 30) + 8;
  constexpr int64_t width = 64;
  const Window make{3, width, 0, 0, at::kBFloat16};
  const at::Tensor buffer = make(0).new_empty({2 * stride + width});
  const at::Tensor near = make(1);
  const at::Tensor far = buffer.as_strided({3, width}, {stride, 1});
  const at::Tensor weight = make.vector(2);
  const at::Tensor angles = placed(normal({3, 16}, 3));
  const at::Tensor targets = placed(at::arange(3), at::kLong);
  const std::vector<int64_t> lengths = {3};
  const Dropout mask{0.5, {1}};
  const auto results = [&](const at::Tensor& x) {
    const Normalized y = add_norm(NormKind::Layer, x, x, weight, weight, 1e-5);
    const at::Tensor heads = x.unflatten(1, {2, 32});
    const AttentionShape shape{lengths, lengths, true, 0.2, mask};
    const Attended attended = attention({heads, heads, heads}, shape);
    std::vector all{y.output,
                    norm_backward(NormKind::Layer, x, x, weight, y.statistics, x).input,
                    activate(Activation::Silu, true, x),
                    activate_backward(Activation::GeluErf, false, x, x),
                    dropout(x, lengths, mask),
                    attended.output,
                    placed(at::zeros(width))};
    add_rows(all.back(), x);
    if (device_of(gpu()).compute_capability() >= 89) {
      all.push_back(cast_to_fp8(x, {at::kFloat8_e4m3fn, angles[0]}).plain.values.view(at::kByte));
      all.push_back(cast_to_fp8(x, {.block_rows = 1}).plain.values.view(at::kByte));
    }
    const at::Tensor copy = near.unflatten(1, {2, 32}).clone();
    attention_backward(attended.output, {copy, copy, copy}, attended, shape,
                       {heads, copy.clone(), copy.clone()});
    rotate(heads, angles, angles, false);
    all.push_back(cross_entropy(x, targets, 1));
    for (int64_t row = 0; row < 3; ++row) all.push_back(x[row].clone());
    return all;
  };
  for (int64_t row = 0; row < 3; ++row) far[row].copy_(near[row]);
  const std::vector<at::Tensor> found = results(far);
  const std::vector<at::Tensor> expected = results(near.clone());
  for (size_t index = 0; index < found.size(); ++index) CHECK(found[index].equal(expected[index]));

  buffer.zero_();
  buffer[-1].fill_(-3);
  CHECK(sum_of_squares(buffer).item<double>() == 9);
}

TEST_SUITE_END();

}  // namespace actorpp::ops::testing
