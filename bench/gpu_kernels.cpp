// Times each GPU kernel at the sizes of bench/models/llama-1.5b, against the GPU's measured
// ceilings.

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <fmt/format.h>

#include <algorithm>
#include <functional>

#include "device/cuda_module.hpp"
#include "device/device.hpp"
#include "ops/cuda/kernel_table.hpp"
#include "ops/fp8.hpp"
#include "ops/softmax.hpp"
#include "spec/precision.hpp"

namespace {

using namespace actorpp;
using namespace actorpp::ops;

constexpr int64_t sequences = 4;  // enough that no kernel's operands fit in the cache
constexpr int64_t length = 4096;
constexpr int64_t tokens = sequences * length;
constexpr int64_t hidden = 2048;
constexpr int64_t inner = 8192;
constexpr int64_t heads = 32;
constexpr int64_t key_heads = 8;
constexpr int64_t head_width = 64;
constexpr int64_t vocabulary = 128256;

at::Tensor random(at::IntArrayRef sizes, at::ScalarType type = at::kBFloat16) {
  return at::empty(sizes, at::TensorOptions(at::kCUDA).dtype(type)).normal_();
}

class Bench {
 public:
  using Call = std::function<void()>;

  Bench() {
    stream_->enter();
    const at::Tensor from = random({int64_t{1} << 29});
    const at::Tensor to = random(from.sizes());
    bytes_per_second_ = 2.0 * from.nbytes() / seconds([&] { to.copy_(from); });
    const at::Tensor square = random({8192, 8192});
    flops_per_second_ = 2.0 * square.numel() * 8192 / seconds([&] { matmul(square, square.t()); });
    fmt::print("Ceilings: a copy moves {:.2f} TB/s, and a product in bf16 does {:.0f} TFLOP/s\n",
               bytes_per_second_ / 1e12, flops_per_second_ / 1e12);
  }

  /// `bytes` counts each operand once.
  void moves(std::string_view name, size_t bytes, const Call& call) {
    report(name, static_cast<double>(bytes), bytes_per_second_, "TB/s", call);
  }
  void computes(std::string_view name, double flops, const Call& call) {
    report(name, flops, flops_per_second_, "TFLOP/s", call);
  }

 private:
  /// The median of several rounds.
  double seconds(const Call& call) {
    constexpr int calls = 5;
    std::vector<DeviceEventPtr> ends(8);
    for (DeviceEventPtr& end : ends) {
      for (int index = 0; index < calls; ++index) call();
      end = stream_->record_event();
    }
    ends.back()->wait();
    std::vector<double> rounds;
    for (size_t index = 1; index < ends.size(); ++index) {
      rounds.push_back(ends[index]->seconds_since(*ends[index - 1]) / calls);
    }
    std::ranges::sort(rounds);
    return rounds[rounds.size() / 2];
  }

  void report(std::string_view name, double work, double ceiling, std::string_view unit,
              const Call& call) {
    const double taken = seconds(call);
    fmt::print("  {:40}{:9.0f} us{:9.2f} {:8}{:5.0f}% of the ceiling\n", name, 1e6 * taken,
               work / taken / 1e12, unit, 100 * work / taken / ceiling);
    std::fflush(stdout);
  }

  std::unique_ptr<Stream> stream_ =
      device_of(at::Device(at::kCUDA, 0)).make_stream(Device::Priority::Compute);
  double bytes_per_second_ = 0;
  double flops_per_second_ = 0;
};

const Dropout& tenth() {
  static const Dropout mask{0.1, std::vector<uint64_t>(sequences, 7)};
  return mask;
}

void time_layers(Bench& bench) {
  const at::Tensor x = random({tokens, hidden});
  const at::Tensor y = random(x.sizes());
  const at::Tensor z = random(x.sizes());
  const at::Tensor weight = random({hidden});
  const at::Tensor sum = random({hidden}, at::kFloat);
  for (const NormKind kind : {NormKind::RootMeanSquare, NormKind::Layer}) {
    const std::string name = kind == NormKind::Layer ? "LayerNorm" : "RMSNorm";
    const at::Tensor bias = kind == NormKind::Layer ? weight : at::Tensor();
    const at::Tensor statistics = norm(kind, x, weight, bias, 1e-5).statistics;
    bench.moves(name, 2 * x.nbytes(), [&] { norm(kind, x, weight, bias, 1e-5); });
    bench.moves(name + " with a residual", 4 * x.nbytes(),
                [&] { add_norm(kind, x, y, weight, bias, 1e-5); });
    bench.moves(name + ", backward", 4 * x.nbytes(),
                [&] { add_rows(sum, norm_backward(kind, y, x, weight, statistics, z).weight); });
  }
  bench.moves("a bias's gradient", x.nbytes(), [&] { add_rows(sum, x); });
  const std::vector<int64_t> lengths(sequences, length);
  bench.moves("dropout", 2 * x.nbytes(), [&] { dropout(x, lengths, tenth()); });

  const at::Tensor rotated =
      random({tokens, heads + 2 * key_heads, head_width}).narrow(1, 0, heads + key_heads);
  const at::Tensor angles = random({tokens, head_width / 2}, at::kFloat);
  const at::Tensor cos = angles.cos();
  const at::Tensor sin = angles.sin();
  bench.moves("rotary positions", 2 * rotated.nbytes(), [&] { rotate(rotated, cos, sin, false); });

  const at::Tensor both = random({tokens, 2 * inner});
  const at::Tensor half = random({tokens, inner});
  const at::Tensor other = random(half.sizes());
  bench.moves("SwiGLU", 3 * half.nbytes(), [&] { activate(Activation::Silu, true, both); });
  bench.moves("SwiGLU, backward", 5 * half.nbytes(),
              [&] { activate_backward(Activation::Silu, true, half, both); });
  bench.moves("GELU", 2 * half.nbytes(), [&] { activate(Activation::GeluTanh, false, half); });
  bench.moves("GELU, backward", 3 * half.nbytes(),
              [&] { activate_backward(Activation::GeluTanh, false, other, half); });

  const at::Tensor logits = random({2048, vocabulary});
  const at::Tensor targets = at::zeros({logits.size(0)}, logits.options().dtype(at::kLong));
  bench.moves("cross-entropy", 2 * logits.nbytes(), [&] { cross_entropy(logits, targets, 1); });
  bench.moves("log-sum-exp", logits.nbytes(), [&] { log_sum_exp(logits); });
}

void time_optimizer(Bench& bench) {
  const auto flat = [] { return random({int64_t{1} << 26}, at::kFloat).abs_(); };
  const std::array state = {flat(), flat(), flat(), flat()};
  const at::Tensor rounded = random(state[0].sizes());
  bench.moves("the gradient's norm", state[0].nbytes(), [&] { sum_of_squares(state[0]); });
  bench.moves("AdamW", 8 * state[0].nbytes() + rounded.nbytes(), [&] {
    adamw(state[0], state[1], state[2], state[3], {1e-3, 0.1, 0.5}, {0.9, 0.99, 1e-8}, rounded);
  });
}

void time_products(Bench& bench, bool has_fp8) {
  const at::Tensor x = random({tokens, inner});
  const at::Tensor weight = random({hidden, inner});
  const at::Tensor y = random({tokens, hidden});
  const at::Tensor sum = random(weight.sizes(), at::kFloat);
  const double flops = 2.0 * tokens * inner * hidden;
  bench.computes("a product with a residual", flops, [&] { matmul(x, weight.t(), y); });
  bench.computes("a weight's gradient, into fp32", flops, [&] { matmul_into(sum, y.t(), x, sum); });
  if (!has_fp8) return;

  const auto cast = [](const at::Tensor& matrix, const at::Tensor& largest) {
    return cast_to_fp8(matrix, {at::kFloat8_e4m3fn, largest, true, /*transposed=*/true});
  };
  const at::Tensor largest = maxima(x);
  bench.moves("amax", x.nbytes(), [&] { maxima(x); });
  bench.moves("the cast to fp8, with its transpose", 2 * x.nbytes(), [&] { cast(x, largest); });
  const std::array casts = {cast(x, largest), cast(weight, largest), cast(y, largest)};
  const at::Tensor out = random(y.sizes());
  bench.computes("a product with a residual, in fp8", flops,
                 [&] { scaled_product_into(out, casts[0].plain, casts[1].plain, y, true); });
  bench.computes("a weight's gradient, from fp8", flops,
                 [&] { scaled_product_into(sum, casts[2].transposed, casts[0].transposed, sum); });
}

void time_blockwise(Bench& bench) {
  const auto cast = [](const at::Tensor& matrix, int64_t block_rows) {
    return cast_to_fp8(matrix, {.transposed = true, .block_rows = block_rows});
  };
  const at::Tensor x = random({tokens, inner});
  const at::Tensor y = random({tokens, hidden});
  const at::Tensor out = random(y.sizes());
  const at::Tensor sum = random({hidden, inner}, at::kFloat);
  const std::array casts = {cast(x, 1), cast(random(sum.sizes()), fp8_block), cast(y, 1)};
  const double flops = 2.0 * tokens * inner * hidden;
  bench.moves("the cast to blocks, with its transpose", 2 * x.nbytes(), [&] { cast(x, 1); });
  bench.computes("a product with a residual, in blocks", flops,
                 [&] { scaled_product_into(out, casts[0].plain, casts[1].plain, y); });
  bench.computes("a weight's gradient, from blocks", flops,
                 [&] { scaled_product_into(sum, casts[2].transposed, casts[0].transposed, sum); });
}

void time_attention(Bench& bench, const std::string& name, const std::vector<int64_t>& lengths,
                    const Dropout& mask) {
  const auto operands = [] {
    const auto parts = random({tokens, heads + 2 * key_heads, head_width})
                           .split_with_sizes({heads, key_heads, key_heads}, 1);
    return AttentionOperands{parts[0], parts[1], parts[2]};
  };
  const AttentionOperands x = operands();
  const AttentionOperands gradients = operands();
  const AttentionShape shape{lengths, lengths, true, 0.125, mask};
  const Attended attended = attention(x, shape);
  const at::Tensor gradient = random(attended.output.sizes());
  double flops = 0;  // of the causal half, with nothing counted that is computed again
  for (const int64_t each : lengths) flops += 2.0 * each * each * heads * head_width;
  bench.computes(name, flops, [&] { attention(x, shape); });
  bench.computes(name + ", backward", 2 * flops,
                 [&] { attention_backward(gradient, x, attended, shape, gradients); });
}

}  // namespace

int main() try {
  const at::Device gpu(at::kCUDA, 0);
  const int capability = device_of(gpu).compute_capability();
  for (const at::ScalarType type : {at::kFloat, at::kBFloat16, at::kHalf}) {
    for (const auto& notice : cuda::checked_kernels(gpu, type).notices) fmt::print("{}\n", notice);
  }
  Bench bench;
  time_layers(bench);
  time_optimizer(bench);
  time_products(bench, capability >= 89);
  if (cuda_module().launcher().has_block_scales(capability)) time_blockwise(bench);
  const std::vector<int64_t> equal(sequences, length);
  time_attention(bench, "attention", equal, {});
  time_attention(bench, "ragged attention", {length - 9, length + 9, length, length}, {});
  time_attention(bench, "attention with dropout", equal, tenth());
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
