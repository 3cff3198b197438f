#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/tensor.h>

#include <limits>

#include "ops/cpu/halves.hpp"
#include "ops/fp8.hpp"
#include "tests/ops/precision_checks.hpp"

namespace actorpp::ops::testing {
namespace {

constexpr float infinity = std::numeric_limits<float>::infinity();
constexpr float not_a_number = std::numeric_limits<float>::quiet_NaN();

at::Tensor brief(const at::Tensor& x) { return x.defined() ? x.to(at::kBFloat16) : x; }

bool same(const at::Tensor& left, const at::Tensor& right) {
  return left.scalar_type() == right.scalar_type() &&
         left.allclose(right, 0, 0, /*equal_nan=*/true);
}

Scaled in_fp8(const at::Tensor& x, at::ScalarType type) {
  return quantize(x, scale_for(maxima(x), type), type);
}

/// Every number of the type, with what lies just below, at and above the half way to the next.
at::Tensor around_every_number(at::ScalarType type) {
  const at::Tensor bits = at::arange(1 << 16, at::kInt);
  const auto number = [&](int step) { return wide(bits.add(step).to(at::kShort).view(type)); };
  // The largest number has no next, so the step from the one before it serves too.
  const at::Tensor ties =
      at::cat({number(0).lerp(number(1), 0.5), number(0).lerp(number(-1), -0.5)}).to(at::kFloat);
  return at::cat({number(0).to(at::kFloat), ties, ties.nextafter(ties.mul(2)),
                  ties.nextafter(ties.div(2)), at::tensor({1e-30F, 7e4F, -3e38F})});
}

TEST_CASE("16-bit conversions are ATen's, at ties, at the ends of the range and in any layout") {
  for (const at::ScalarType type : {at::kBFloat16, at::kHalf}) {
    CAPTURE(type);
    const at::Tensor floats = around_every_number(type);
    on_every_instruction_set([&](const cpu::Kernels& kernels) {
      const at::Tensor halves = cpu::halves::empty(floats.sizes(), type);
      cpu::halves::round_into(kernels, halves, floats);
      CHECK(same(halves, floats.to(type)));
      CHECK(same(cpu::halves::widened(kernels, halves), halves.to(at::kFloat)));

      const at::Tensor whole = normal({5, 6, 7}, 1).to(type);
      for (const at::Tensor& view : {whole.flatten(1).t(), whole.narrow(1, 1, 3),
                                     whole.narrow(2, 1, 3), whole.narrow(0, 0, 0)}) {
        CHECK(same(cpu::halves::widened(kernels, view), view.to(at::kFloat)));
        const at::Tensor written = normal(view.sizes(), 2);
        cpu::halves::round_into(kernels, view, written);
        CHECK(same(view, written.to(type)));
      }
    });
  }
}

TEST_CASE("a product of bf16 factors adds to an fp32 sum without rounding it") {
  const at::Tensor a = brief(normal({40, 19}, 1)).t();
  const at::Tensor b = brief(normal({40, 23}, 2));
  const at::Tensor sum = normal({19, 23}, 3);
  const at::Tensor expected = wide(sum).addmm(wide(a), wide(b));
  matmul_into(sum, a, b, sum);
  CHECK(error(sum, expected) < 1e-6);
}

// The reference is what a GPU runs wherever it has no fused kernel.
void check_roundings(at::ScalarType narrow, double rounding) {
  CAPTURE(narrow);
  const auto rounded = [&](const at::Tensor& x) { return x.to(narrow); };
  const auto close = [&](const at::Tensor& actual, const at::Tensor& exact, at::ScalarType type,
                         double roundings = 1) {
    CHECK((actual.scalar_type() == type));
    CHECK(error(actual, exact) < (type == at::kFloat ? 1e-5 : roundings * rounding));
  };
  const at::Tensor x = rounded(normal({37, 20}, 1));
  const at::Tensor gradient = rounded(normal({37, 20}, 2));
  const at::Tensor weight = rounded(normal({20}, 3));

  const NormKind kind = NormKind::Layer;
  const Normalized exact = reference::norm(kind, wide(x), wide(weight), wide(weight), 1e-5);
  for (const auto forward : {norm, reference::norm}) {
    const Normalized result = forward(kind, x, weight, weight, 1e-5);
    close(result.output, exact.output, narrow);
    close(result.statistics, exact.statistics, at::kFloat);
  }
  const NormGradients slopes = reference::norm_backward(kind, wide(gradient), wide(x), wide(weight),
                                                        exact.statistics, wide(x));
  for (const auto backward : {norm_backward, reference::norm_backward}) {
    const NormGradients result =
        backward(kind, gradient, x, weight, exact.statistics.to(at::kFloat), x);
    close(result.input, slopes.input, narrow);
    close(result.weight, slopes.weight, at::kFloat);
    close(result.bias, slopes.bias, at::kFloat);
  }

  const at::Tensor targets = at::arange(37).remainder(20);
  const at::Tensor of_logits = wide(x);
  const at::Tensor loss = reference::cross_entropy(of_logits, targets, 2);
  for (const auto score : {cross_entropy, reference::cross_entropy}) {
    const at::Tensor logits = x.clone();
    CHECK(error(score(logits, targets, 2), loss) < 1e-6);
    close(logits, of_logits, narrow);
  }

  const AttentionCase example{{{5, 9}, {5, 9}, true, 0.3, {0.2, {1, 2}}}, 4, 2, 8, true};
  const auto operands = [&](uint64_t seed) {
    const AttentionOperands drawn = example.operands(seed);
    return AttentionOperands{rounded(drawn.query), rounded(drawn.key), rounded(drawn.value),
                             rounded(drawn.bias)};
  };
  const AttentionOperands given = operands(1);
  const at::Tensor of_output = rounded(normal({14, 32}, 9));
  const Attended attended = reference::attention(wide(given), example.shape);
  const AttentionOperands expected = wide(given);
  reference::attention_backward(wide(of_output), wide(given), attended, example.shape, expected);
  for (const auto& [forward, backward] :
       {std::pair(&attention, &attention_backward),
        std::pair(&reference::attention, &reference::attention_backward)}) {
    const Attended result = forward(given, example.shape);
    close(result.output, attended.output, narrow, 4);
    const AttentionOperands actual = operands(5);
    backward(of_output, given, result, example.shape, actual);
    for (const auto part : {&AttentionOperands::query, &AttentionOperands::key,
                            &AttentionOperands::value, &AttentionOperands::bias}) {
      close(actual.*part, expected.*part, narrow, 4);
    }
  }
}

TEST_CASE("in 16 bits both the reference and the CPU's path round little, and sum in fp32") {
  check_roundings(at::kBFloat16, 0x1p-8);
  check_roundings(at::kHalf, 0x1p-11);
}

TEST_CASE("no operation hides an overflow of fp16") { check_overflows(at::kCPU); }

TEST_CASE("fp16 passes through fp8 with a scale that it cannot hold itself") {
  const at::Tensor x = at::tensor({0x1p-14F, -0x1p-20F}).to(at::kHalf);
  const at::Tensor scale = scale_for(maxima(x).squeeze(), at::kFloat8_e5m2);
  CHECK(same(dequantize(quantize(x, scale, at::kFloat8_e5m2), at::kHalf), x));
}

TEST_CASE("an fp8 scale is the least power of two that fits the amax") {
  const at::Tensor largest = at::tensor({448.0F, 449.0F, 1.0F, 0.0F, infinity});
  CHECK(same(scale_for(largest, at::kFloat8_e4m3fn),
             at::tensor({1.0F, 2.0F, 0x1p-8F, 0x1p-60F, infinity})));
  CHECK(scale_for(at::tensor({57344.0F}), at::kFloat8_e5m2).item<float>() == 1);
  CHECK(maxima(brief(at::tensor({1.0F, -3.0F}))).item<float>() == 3);
}

TEST_CASE("fp8 rounds to nearest, saturates, and hides no NaN") {
  const at::Tensor x = at::tensor({2.3F, -1e9F, 0.0F, not_a_number});
  const at::Tensor two = at::tensor({2.0F});
  CHECK(same(dequantize(quantize(x, two, at::kFloat8_e4m3fn), at::kFloat),
             at::tensor({2.25F, -896.0F, 0.0F, not_a_number})));
  CHECK(same(dequantize(quantize(x, two, at::kFloat8_e5m2), at::kFloat),
             at::tensor({2.5F, -114688.0F, 0.0F, not_a_number})));
  for (const float poison : {infinity, not_a_number}) {
    CHECK_FALSE(
        all_finite(dequantize(in_fp8(at::tensor({1.0F, poison}), at::kFloat8_e5m2), at::kFloat)));
  }
}

TEST_CASE("a scaled product is that of the numbers it stands for, over any count of tokens") {
  for (const int64_t tokens : {1, 16, 21}) {
    const auto cast = [](const at::Tensor& x, at::ScalarType type) {
      return cast_to_fp8(x, {type, maxima(x), true, /*transposed=*/true});
    };
    const Fp8Matrix gradient = cast(brief(normal({tokens, 48}, 1, 1e-6)), at::kFloat8_e5m2);
    const Fp8Matrix input = cast(brief(normal({tokens, 32}, 2, 1e6)), at::kFloat8_e4m3fn);
    const at::Tensor product = at::empty({48, 32});
    scaled_product_into(product, gradient.transposed, input.transposed);
    const at::Tensor exact = dequantize(gradient.plain, at::kDouble).t();
    CHECK(error(product, exact.mm(dequantize(input.plain, at::kDouble))) < 1e-6);
  }
  const Scaled odd = in_fp8(normal({16, 20}, 1), at::kFloat8_e4m3fn);
  CHECK_THROWS(scaled_product_into(at::empty({16, 16}), odd, odd));
}

TEST_CASE("blocks are scaled each by itself, and multiply as the numbers they stand for") {
  check_blockwise(at::kCPU, 1e-6);
  const Scaled square = cast_to_fp8(normal({16, 16}, 1), {.block_rows = 128}).plain;
  CHECK_THROWS(scaled_product_into(at::empty({16, 16}), square, square));
}

}  // namespace
}  // namespace actorpp::ops::testing
