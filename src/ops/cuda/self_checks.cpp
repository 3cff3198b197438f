#include "ops/cuda/self_checks.hpp"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>

#include "device/cuda_module.hpp"
#include "device/device.hpp"
#include "ops/cuda/attention_kernels.hpp"
#include "ops/cuda/fused.hpp"
#include "ops/indices.hpp"
#include "spec/precision.hpp"

namespace actorpp::ops::cuda {

class CheckOperands {
 public:
  /// On the CPU the activations are rounded to `type`, and then kept in fp32.
  CheckOperands(at::Device device, at::ScalarType type) : device_(device), type_(type) {}

  at::Tensor operator()(at::IntArrayRef sizes) {
    const at::Tensor rounded = drawn(sizes).to(type_);
    return device_.is_cpu() ? rounded.to(at::kFloat) : upload(rounded, device_);
  }
  at::Tensor fp32(at::IntArrayRef sizes) { return upload(drawn(sizes), device_); }
  at::ScalarType type() const { return type_; }
  at::Tensor placed(const at::Tensor& x) const { return upload(x, device_); }
  /// For operands that are derived from others, by a reference that rounds nothing.
  CheckOperands on_cpu() const {
    CheckOperands copy = *this;
    copy.device_ = at::kCPU;
    return copy;
  }

 private:
  at::Tensor drawn(at::IntArrayRef sizes) {
    at::Tensor x = at::empty(sizes, at::kFloat);
    ops::fill_uniform(x, random_key({++draws_}), 2);
    return x;
  }

  at::Device device_;
  at::ScalarType type_;
  uint64_t draws_ = 0;
};

namespace {

using Results = std::vector<at::Tensor>;

// With an odd width a row is aligned or not by turns, and ends in part of a packet. This one also
// takes two warps.
constexpr int64_t check_rows = 9;
constexpr int64_t check_width = 267;

Results norm_results(const KernelTable& table, CheckOperands& make) {
  Results results;
  for (const NormKind kind : {NormKind::RootMeanSquare, NormKind::Layer}) {
    const bool layer = kind == NormKind::Layer;
    const at::Tensor x = make({check_rows, check_width});
    const at::Tensor other = make(x.sizes());
    const at::Tensor weight = make({check_width});
    const at::Tensor none;
    const Normalized y =
        table.add_norm(kind, x, layer ? other : none, weight, layer ? weight : none, 1e-5);
    const NormGradients of =
        table.norm_backward(kind, other, layer ? y.sum : x, weight, y.statistics, layer ? none : x);
    results.insert(results.end(), {y.output, of.input});
    for (const at::Tensor& partials : {of.weight, layer ? of.bias : x}) {
      table.add_rows(results.emplace_back(make.fp32({check_width})), partials);
    }
  }
  return results;
}

Results rotary_results(const KernelTable& table, CheckOperands& make) {
  const at::Tensor cos = make.fp32({check_rows, 12});
  const at::Tensor sin = make.fp32(cos.sizes());
  const auto parts = [](const at::Tensor& x) {
    return AttentionOperands{x.narrow(1, 0, 2), x.narrow(1, 2, 1), x.narrow(1, 3, 1)};
  };
  const at::Tensor x = make({check_rows, 4, 24});
  const at::Tensor copy = make(x.sizes());
  table.copy_gradients(parts(x), parts(copy), cos, sin);
  table.rotate(x.narrow(1, 0, 3), cos, sin, /*inverse=*/false);
  return {x, copy};
}

Results activation_results(const KernelTable& table, CheckOperands& make) {
  const at::Tensor x = make({check_rows, 38});
  Results results;
  for (const Activation function :
       {Activation::Silu, Activation::Relu, Activation::GeluTanh, Activation::GeluErf}) {
    for (const bool gated : {false, true}) {
      const at::Tensor y = results.emplace_back(table.activate(function, gated, x));
      results.push_back(table.activate_backward(function, gated, make(y.sizes()), x));
    }
  }
  return results;
}

Results dropout_results(const KernelTable& table, CheckOperands& make) {
  const std::array<int64_t, 2> lengths = {2, check_rows - 2};
  return {
      table.dropout(make({check_rows, 19}), lengths, {0.3, {random_key({1}), random_key({2})}})};
}

Results loss_results(const KernelTable& table, CheckOperands& make) {
  constexpr int64_t vocabulary = 1101;  // two warps
  const at::Tensor logits = make({3, vocabulary});
  const at::Tensor shard = make(logits.sizes());
  const at::Tensor loss =
      table.cross_entropy(logits, index_tensor({{0, 77, vocabulary - 1}}, logits.device()), 0.5);
  const at::Tensor log_sums = table.log_sum_exp(shard);
  table.exponentiate(shard, log_sums, 0.5);
  // The targets' columns are apart, as they are far larger than the others.
  return {loss, logits, logits.narrow(1, 78, 1000), log_sums, shard};
}

Results attention_results(const KernelTable& table, CheckOperands& make) {
  constexpr int64_t longest = 66;  // two tiles
  const AttentionShape shape{
      {3, longest}, {5, longest}, true, 0.3, {0.2, {random_key({1}), random_key({2})}},
      {},           /*window=*/40};
  const auto operands = [&] {
    return AttentionOperands{make({longest + 3, 2, 8}), make({longest + 5, 1, 8}),
                             make({longest + 5, 1, 8}), make({2, 2 * longest - 1})};
  };
  const AttentionOperands x = operands();
  const AttentionOperands of = operands();
  const Attended y = table.attention(x, shape);
  table.attention_backward(make(y.output.sizes()), x, y, shape, of);
  return {y.output, y.statistics, of.query, of.key, of.value, of.bias};
}

// One group is empty, and none is a whole number of tiles.
Results grouped_results(const KernelTable& table, CheckOperands& make) {
  const at::Tensor ends = make.placed(at::tensor({3, 3, 8}, at::kInt));
  const at::Tensor x = make({8, 24});
  const at::Tensor y = make({8, 16});
  const at::Tensor weight = make({3, 16, 24});
  const at::Tensor sums = make.fp32(weight.sizes());
  table.add_grouped_products(sums, y, x, ends);
  return {table.grouped_matmul(x, weight.mT(), ends, y), table.grouped_matmul(y, weight, ends, {}),
          sums};
}

Results mixing_results(const KernelTable& table, CheckOperands& make) {
  const at::Tensor slots = make.placed(at::tensor({2, 0, 3, 1}, at::kLong).view({2, 2}));
  const at::Tensor rows = make({4, check_width});
  const at::Tensor weights = make.fp32(slots.sizes());
  const at::Tensor other = make({2, check_width});
  const MixGradients of = table.mix_rows_backward(other, rows, slots, weights);
  return {table.mix_rows(rows, slots, weights, other), of.rows, of.weights};
}

Results nf4_results(const KernelTable& table, CheckOperands& make) {
  constexpr int64_t group = 16;
  const at::Tensor values = make.on_cpu().fp32({64, group});
  const at::Tensor maxima = values.abs().amax(1);
  const at::Tensor out = make({3, check_width});
  const at::Tensor codes = quantize_nf4(values.flatten(), maxima, group);
  table.dequantize_nf4(out, {make.placed(codes), make.placed(maxima), group, /*first=*/7});
  return {out};
}

Results cudnn_results(const KernelTable& table, CheckOperands& make) {
  const AttentionShape shape{{128, 128}, {128, 128}, true, 0.125};
  const auto operands = [&] {
    const auto parts = make({256, 4, 64}).split_with_sizes({2, 1, 1}, 1);
    return AttentionOperands{parts[0], parts[1], parts[2]};
  };
  const AttentionOperands x = operands();
  AttentionOperands of = operands();
  const at::Tensor gradient = make(x.query.sizes());
  const Attended y = (table.has_cudnn_attention ? cudnn_attention : reference::attention)(x, shape);
  if (table.has_cudnn_attention) {
    of = cudnn_attention_backward(x, shape, {y.output, y.statistics, gradient});
  } else {
    reference::attention_backward(gradient.flatten(1), x, y, shape, of);
  }
  return {y.output, y.statistics, of.query, of.key, of.value};
}

Results optimizer_results(const KernelTable& table, CheckOperands& make) {
  const auto flat = [&] { return make.fp32({check_width + 1}).narrow(0, 1, check_width); };
  const at::Tensor weight = flat();
  const at::Tensor gradient = flat();
  const at::Tensor average = flat();
  const at::Tensor squares = make.placed(make.on_cpu().fp32({check_width}).square());
  const at::Tensor rounded = make.placed(
      at::empty({check_width}, make.type() == at::kFloat ? at::kBFloat16 : make.type()));
  const at::Tensor sum = table.sum_of_squares(make({10 * check_width}));
  table.adamw(weight, gradient, average, squares, {0.1, 0.2, 0.5}, {0.9, 0.99, 0.01, 3}, rounded);
  return {sum, weight, gradient, average, squares, rounded};
}

Results residual_results(const KernelTable& table, CheckOperands& make) {
  const at::Tensor a = make({check_rows, 32});
  const at::Tensor b = make({48, 32});
  const at::Tensor addend = make({check_rows, 48});
  const at::Tensor out = make(addend.sizes());
  table.matmul_into(out, a, b.t(), addend);
  return {out};
}

Results fp8_results(const KernelTable& table, CheckOperands& make) {
  const at::Tensor x = make({check_rows, 48});
  const at::Tensor weight = make({32, 48});
  const at::Tensor observed = make.placed(at::empty({}, at::kFloat).zero_());
  const Fp8Matrix a = table.cast_to_fp8(
      x, {at::kFloat8_e5m2, table.maxima(x), true, /*transposed=*/true, false, observed});
  const Fp8Matrix b = table.cast_to_fp8(weight, {at::kFloat8_e4m3fn, table.maxima(weight)});
  const at::Tensor product = make({check_rows, 32});
  const at::Tensor sum = make.fp32(product.sizes());
  // cuBLASLt adds a bias only to a result in bf16.
  const at::Tensor addend = make.type() == at::kBFloat16 ? make({32}) : make(product.sizes());
  table.scaled_product_into(product, a.plain, b.plain, addend, /*fast=*/true);
  table.scaled_product_into(sum, a.plain, b.plain, sum, /*fast=*/false);
  // The tensor cores sum fp8's products in less than fp32.
  return {observed, a.transposed.values.to(at::kFloat), product.to(at::kBFloat16),
          sum.to(at::kBFloat16)};
}

Results block_results(const KernelTable& table, CheckOperands& make) {
  // Two blocks each way, of different magnitudes, so that a misplaced scale shows.
  const auto cast = [&](int64_t rows, int64_t columns, at::ScalarType type, int64_t block_rows) {
    const at::Tensor x = make({rows, columns});
    x.slice(0, fp8_block).mul_(2);
    x.slice(1, fp8_block).mul_(4);
    return table.cast_blocks_to_fp8(x,
                                    {.type = type, .transposed = true, .block_rows = block_rows});
  };
  const Fp8Matrix input = cast(137, 144, at::kFloat8_e4m3fn, 1);
  const Fp8Matrix weight = cast(160, 144, at::kFloat8_e4m3fn, fp8_block);
  const Fp8Matrix gradient = cast(137, 160, at::kFloat8_e5m2, 1);
  const at::Tensor output = make({144, 160});
  const at::Tensor of_input = make({144, 144});
  const at::Tensor of_weight = make.fp32({160, 144});
  table.block_product_into(output, input.plain, weight.plain, make({160}));
  table.block_product_into(of_input, gradient.plain, weight.transposed, make(of_input.sizes()));
  table.block_product_into(of_weight, gradient.transposed, input.transposed, of_weight);
  return {output, of_input, of_weight};
}

/// As a share of a result's largest element.
double tolerance_in(at::ScalarType type) {
  return type == at::kBFloat16 ? 2e-2 : type == at::kHalf ? 4e-3 : 1e-4;
}

}  // namespace

std::span<const SelfCheck> self_checks() {
  static constexpr SelfCheck checks[] = {
      {"norms",
       [](KernelTable& table) {
         table.add_norm = fused::add_norm;
         table.norm_backward = fused::norm_backward;
         table.add_rows = fused::add_rows;
       },
       norm_results},
      {"rotary positions",
       [](KernelTable& table) {
         table.rotate = fused::rotate;
         table.copy_gradients = fused::copy_gradients;
       },
       rotary_results},
      {"activation functions",
       [](KernelTable& table) {
         table.activate = fused::activate;
         table.activate_backward = fused::activate_backward;
       },
       activation_results},
      {"dropout", [](KernelTable& table) { table.dropout = fused::dropout; }, dropout_results},
      {"the loss",
       [](KernelTable& table) {
         table.cross_entropy = fused::cross_entropy;
         table.log_sum_exp = fused::log_sum_exp;
         table.exponentiate = fused::exponentiate;
       },
       loss_results},
      {"attention with dropout or a bias",
       [](KernelTable& table) {
         table.attention = fused::attention;
         table.attention_backward = fused::attention_backward;
       },
       attention_results},
      {"the experts' products",
       [](KernelTable& table) {
         table.grouped_matmul = fused::grouped_matmul;
         table.add_grouped_products = fused::add_grouped_products;
       },
       grouped_results},
      {"CUTLASS's grouped products",
       [](KernelTable& table) {
         table.grouped_matmul = fused::cutlass_grouped_matmul;
         table.add_grouped_products = fused::add_cutlass_grouped_products;
       },
       grouped_results,
       [](int capability, at::ScalarType type) {
         return type == at::kBFloat16 && (capability / 10 == 9 || capability / 10 == 10);
       }},
      {"the experts' weighted sums",
       [](KernelTable& table) {
         table.mix_rows = fused::mix_rows;
         table.mix_rows_backward = fused::mix_rows_backward;
       },
       mixing_results},
      {"NF4 weights", [](KernelTable& table) { table.dequantize_nf4 = fused::dequantize_nf4; },
       nf4_results},
      {"AdamW and the gradient norm",
       [](KernelTable& table) {
         table.adamw = fused::adamw;
         table.sum_of_squares = fused::sum_of_squares;
       },
       optimizer_results},
      {"products with a residual",
       [](KernelTable& table) { table.matmul_into = fused::matmul_into; }, residual_results,
       [](int, at::ScalarType type) { return type != at::kFloat; }},
      // It uses Hopper's and Blackwell's own instructions, which FlashAttention-2 does not.
      {"cuDNN's attention", [](KernelTable& table) { table.has_cudnn_attention = true; },
       cudnn_results,
       [](int capability, at::ScalarType type) {
         return type != at::kFloat && (capability / 10 == 9 || capability / 10 == 10);
       }},
      {"fp8",
       [](KernelTable& table) {
         table.maxima = fused::maxima;
         table.cast_to_fp8 = fused::cast_to_fp8;
         table.scaled_product_into = fused::scaled_product_into;
       },
       fp8_results,
       [](int capability, at::ScalarType type) { return capability >= 89 && type != at::kHalf; }},
      {"blockwise fp8",
       [](KernelTable& table) {
         table.cast_blocks_to_fp8 = fused::cast_blocks_to_fp8;
         table.block_product_into = fused::block_product_into;
       },
       block_results,
       [](int capability, at::ScalarType type) {
         return type == at::kBFloat16 && cuda_module().launcher().has_block_scales(capability);
       }},
  };
  return checks;
}

bool passes(const SelfCheck& check, at::Device gpu, at::ScalarType type) {
  const at::AutoDispatchBelowADInplaceOrView without_autograd;
  KernelTable candidate;
  check.install(candidate);
  CheckOperands on_gpu(gpu, type);
  CheckOperands on_cpu = on_gpu.on_cpu();
  Results found = check.results(candidate, on_gpu);
  Results expected = check.results({}, on_cpu);
  Results allowed;
  for (size_t index = 0; index < found.size(); ++index) {
    const double tolerance = std::max(tolerance_in(type), tolerance_in(found[index].scalar_type()));
    found[index] = found[index].to(at::kFloat).flatten();
    const at::Tensor& right = expected[index] = expected[index].to(at::kFloat).flatten();
    allowed.push_back(right.abs().max().mul(tolerance).expand_as(right));
  }
  const at::Tensor errors = at::cat(found).sub_(upload(at::cat(expected), gpu)).abs_();
  return errors.le(upload(at::cat(allowed), gpu)).all().item<bool>();
}

}  // namespace actorpp::ops::cuda
