// The arithmetic of the libraries whose host code cannot run here: cuBLASLt's products, and cuDNN's
// attention.

#include <ATen/ATen.h>
#include <c10/core/InferenceMode.h>
#include <torch/library.h>

#include "device/threads.hpp"
#include "tests/emulator/emulator.hpp"
#include "tests/emulator/rules.hpp"

namespace emulator {
namespace {

at::Tensor tensor_of(const Product::Operand& x) {
  const at::ScalarType type = x.type == CUDA_R_32F       ? at::kFloat
                              : x.type == CUDA_R_16BF    ? at::kBFloat16
                              : x.type == CUDA_R_16F     ? at::kHalf
                              : x.type == CUDA_R_8F_E4M3 ? at::kFloat8_e4m3fn
                                                         : at::kFloat8_e5m2;
  const at::Tensor stored = at::from_blob(x.data, {x.rows, x.columns}, {1, x.stride}, type);
  return x.transposed ? stored.t() : stored;
}

/// In place, for a factor whose rows run along the sum.
void scale_blocks(const at::Tensor& factor, const at::Tensor& scales, int64_t block) {
  const at::Tensor by_row = scales.repeat_interleave(block, 0).narrow(0, 0, factor.size(0));
  for (int64_t step = 0; step < scales.size(1); ++step) {
    factor.slice(1, 128 * step, 128 * (step + 1)).mul_(by_row.narrow(1, step, 1));
  }
}

void multiply_on_cpu(const Product& product) {
  const c10::InferenceMode no_autograd;
  actorpp::use_threads_here(1);
  const auto wide = [](const Product::Operand& x) { return tensor_of(x).to(at::kFloat).t(); };
  const at::Tensor a = wide(product.a);
  const at::Tensor b = wide(product.b);
  if (product.a_block > 0) {
    scale_blocks(a.t(), tensor_of(product.a_scale), product.a_block);
    scale_blocks(b, tensor_of(product.b_scale), product.b_block);
  }
  const at::Tensor sum = b.mm(a);
  for (const auto& scale : {product.a_scale, product.b_scale}) {
    if (scale.data != nullptr && product.a_block == 0) sum.mul_(wide(scale));
  }
  for (const auto& addend : {product.c, product.bias}) {
    if (addend.data != nullptr) sum.add_(wide(addend));
  }
  TORCH_CHECK(sum.t().sizes() == tensor_of(product.d).sizes(), "the result has the wrong shape");
  tensor_of(product.d).t().copy_(sum);
}

/// [batch, heads, rows, width] as flash attention takes it, within the limits of LibTorch's
/// check_cudnn_tensor_shapes.
at::Tensor for_flash(Call& call, const char* name) {
  const at::Tensor x = call.tensor(name);
  TORCH_CHECK(x.dim() == 4 && x.size(3) <= 128 && x.size(3) % 8 == 0 && x.stride(3) == 1 &&
                  x.itemsize() == 2,
              "cuDNN's attention cannot take this ", name);
  return x.transpose(1, 2);
}

/// cuDNN's causal mask starts at the first key, and flash attention's ends at the last.
void expect_flash_equals_cudnn(Call& call) {
  TORCH_CHECK(!call.tensor("attn_bias").defined() && call["dropout_p"].toDouble() == 0 &&
                  (!call["is_causal"].toBool() ||
                   call.tensor("query").size(2) == call.tensor("key").size(2)),
              "cuDNN's attention is emulated without a bias or dropout, and for a square mask");
}

Call pop_call(const c10::OperatorHandle& op, c10::Stack* stack) {
  Call call{op, torch::jit::pop(*stack, op.schema().arguments().size())};
  TORCH_CHECK(!is_broken("cuDNN"), "cuDNN has no execution plan");
  expect_flash_equals_cudnn(call);
  return call;
}

}  // namespace

void cudnn_attention(const c10::OperatorHandle& op, c10::Stack* stack) {
  Call call = pop_call(op, stack);
  const at::Tensor query = for_flash(call, "query");
  const at::Tensor key = for_flash(call, "key");
  const auto [output, statistics, state, unused, mask] = at::_flash_attention_forward(
      query, key, for_flash(call, "value"), {}, {}, query.size(1), key.size(1), 0,
      call["is_causal"].toBool(), false, call["scale"].toOptional<double>());
  const at::Tensor seed = query.new_empty({}, at::kLong);
  torch::jit::push(*stack, output.transpose(1, 2), statistics.unsqueeze(3), at::Tensor(),
                   at::Tensor(), query.size(1), key.size(1), seed, seed, at::Tensor());
}

void cudnn_attention_backward(const c10::OperatorHandle& op, c10::Stack* stack) {
  Call call = pop_call(op, stack);
  const at::Tensor query = for_flash(call, "query");
  const at::Tensor key = for_flash(call, "key");
  const at::Tensor state = query.new_empty({2}, at::kUInt64);
  const auto [of_query, of_key, of_value] = at::_flash_attention_backward(
      for_flash(call, "grad_out"), query, key, for_flash(call, "value"), for_flash(call, "out"),
      call.tensor("logsumexp").squeeze(3), {}, {}, query.size(1), key.size(1), 0,
      call["is_causal"].toBool(), state, state, call["scale"].toOptional<double>());
  torch::jit::push(*stack, of_query.transpose(1, 2), of_key.transpose(1, 2),
                   of_value.transpose(1, 2));
}

[[gnu::constructor]] void install_cublas_lt() { multiply = multiply_on_cpu; }

}  // namespace emulator
