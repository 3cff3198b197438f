// The operators that the CPU lacks, or computes at another precision. Like their CUDA kernels,
// these compute in fp32 and round once, as the results are stored. They share no code with the
// program. Paths are in PyTorch's aten/src/ATen/native/.
#include "tests/emulator/rules.hpp"

#include <ATen/CPUGeneratorImpl.h>

#include <ATen/ops/cat.h>
#include <ATen/ops/conv2d.h>
#include <ATen/ops/stack.h>
#include <map>
#include <random>

namespace emulator {
namespace {

Tensors in_fp32(Call& call) {
  std::vector<std::pair<at::Tensor, at::Tensor>> written;
  for (size_t index = 0; index < call.arguments.size(); ++index) {
    c10::IValue& argument = call.arguments[index];
    if (!argument.isTensor()) continue;
    const at::Tensor narrow = argument.toTensor();
    if (!narrow.defined() || !narrow.is_floating_point() || narrow.itemsize() >= 4) continue;
    argument = narrow.to(at::kFloat);
    const c10::AliasInfo* alias = call.op.schema().arguments()[index].alias_info();
    if (alias != nullptr && alias->isWrite()) written.emplace_back(narrow, argument.toTensor());
  }
  if (call.has("half_to_float")) call["half_to_float"] = false;
  Tensors results = as_on_cpu(call);
  for (const auto& [narrow, wide] : written) narrow.copy_(wide);
  return results;
}

Tensors result_of(Call& call, const at::Tensor& value) {
  if (call.has("out")) call.tensor("out").copy_(value);
  return {value};
}

Tensors product_in_other_type(Call& call) {
  if (!call.has("mat1")) return result_of(call, call.wide("self").matmul(call.wide("mat2")));
  return result_of(
      call, call.wide("self").addmm(call.wide("mat1"), call.wide("mat2"), call["beta"].toScalar(),
                                    call["alpha"].toScalar()));
}

// cuda/ScaledBlas.cpp checks the types, the layouts, the multiples of 16 and the capability. The
// alignment is cuBLASLt's, under "FP8" in the documentation of cublasLtMatmul.
Tensors scaled_mm(Call& call) {
  expect_aligned(call, "self");
  expect_aligned(call, "mat2");
  const at::Tensor product =
      call.wide("self").mm(call.wide("mat2")).mul(call.wide("scale_a")).mul(call.wide("scale_b"));
  return result_of(call, call.tensor("bias").defined() ? product.add(call.wide("bias")) : product);
}

// cuda/GroupedBlas.cpp checks the types and the strides. The offsets divide the rows of a matrix
// that meets a stack, or else the depth of two matrices.
Tensors grouped_mm(Call& call) {
  const at::Tensor a = call.wide("self");
  const at::Tensor b = call.wide("mat2");
  const at::Tensor ends = call.tensor("offs");
  TORCH_CHECK(a.dim() == 2, "a stack on the left is not emulated");
  Tensors products;
  for (int64_t group = 0, first = 0; group < ends.numel(); ++group) {
    const auto end = ends[group].item<int64_t>();
    products.push_back(b.dim() == 3 ? a.slice(0, first, end).mm(b[group])
                                    : a.slice(1, first, end).mm(b.slice(0, first, end)));
    first = end;
  }
  return {b.dim() == 3 ? at::cat(products) : at::stack(products)};
}

// cuda/layer_norm_kernel.cu takes the data pointers of these as they are.
Tensors layer_norm_backward(Call& call) {
  for (const char* name : {"mean", "rstd"}) expect_dense(call, name);
  call["grad_out"] = call.tensor("grad_out").contiguous();
  return in_fp32(call);
}

Tensors rms_norm_backward(Call& call) {
  expect_dense(call, "rstd");
  TORCH_CHECK(call["normalized_shape"].toListRef().size() == 1, "only one axis is emulated");
  const at::Tensor gradient = call.wide("grad_out");
  const at::Tensor factor = call.tensor("rstd");
  const at::Tensor unit = call.wide("input").mul(factor);
  const at::Tensor inner =
      call.tensor("weight").defined() ? gradient.mul(call.wide("weight")) : gradient;
  return {inner.sub(unit.mul(inner.mul(unit).mean(-1, true))).mul(factor),
          gradient.mul(unit).reshape({-1, unit.size(-1)}).sum(0)};
}

// Under autocast, cuda/SoftMax.cu takes fp32 gradients to an fp16 input's.
Tensors softmax_backward(Call& call) {
  call["input_dtype"] = call.tensor("grad_output").scalar_type();
  return as_on_cpu(call);
}

// Unlike the CPU's, cuda/ActivationLogSigmoidKernel.cu leaves the buffer empty.
Tensors log_sigmoid(Call& call) {
  const at::Tensor x = call.tensor("self").to(at::kDouble);
  return {x.clamp_max(0).sub(x.abs().neg().exp().log1p())};
}

Tensors log_sigmoid_backward(Call& call) {
  return {call.tensor("self").to(at::kDouble).neg().sigmoid().mul(call.tensor("grad_output"))};
}

// cuda/SummaryOps.cu takes integers too, and counts in their type.
Tensors histc(Call& call) {
  const at::ScalarType type = call.tensor("self").scalar_type();
  call["self"] = call.tensor("self").to(at::kDouble);
  return {as_on_cpu(call).front().to(type)};
}

Tensors depthwise_convolution(Call& call) {
  const at::Tensor x = call.wide("self");
  const at::Tensor bias = call.tensor("bias").defined() ? call.wide("bias") : at::Tensor();
  return {at::conv2d(x, call.wide("weight"), bias, call["stride"].toIntVector(),
                     call["padding"].toIntVector(), call["dilation"].toIntVector(), x.size(1))};
}

Tensors dropout(Call& call) {
  const at::Tensor x = call.tensor("input");
  const double keep =
      call["train"].toOptional<bool>().value_or(true) ? 1 - call["p"].toDouble() : 1;
  const at::Tensor kept =
      x.new_empty(x.sizes(), at::kFloat).bernoulli_(keep, generator_at(call.seed, call.offset));
  return {x.mul(kept).mul(keep > 0 ? 1 / keep : 0), kept};
}

Tensors dropout_backward(Call& call) {
  return {call.tensor("grad_output").mul(call.wide("mask")).mul(call["scale"].toDouble())};
}

}  // namespace

Tensors as_on_cpu(Call& call) {
  if (call.has("generator")) call["generator"] = generator_at(call.seed, call.offset);
  call.op.callBoxed(call.arguments);
  return tensors_in(call.arguments);
}

Rule rule_for(const std::string& name) {
  static const std::map<std::string, Rule> rules = {
      {"_conv_depthwise2d", depthwise_convolution},
      {"_efficient_attention_backward", attention_backward},
      {"_efficient_attention_forward", attention_forward},
      {"_flash_attention_backward", attention_backward},
      {"_flash_attention_forward", attention_forward},
      {"_fused_rms_norm", in_fp32},
      {"_fused_rms_norm_backward", rms_norm_backward},
      {"_grouped_mm", grouped_mm},
      {"_log_softmax", in_fp32},
      {"_log_softmax_backward_data", softmax_backward},
      {"_scaled_mm", scaled_mm},
      {"_scaled_mm.out", scaled_mm},
      {"_softmax", in_fp32},
      {"_softmax_backward_data", softmax_backward},
      {"addmm", in_fp32},
      {"addmm.dtype", product_in_other_type},
      {"addmm.dtype_out", product_in_other_type},
      {"addmm.out", in_fp32},
      {"addmm_", in_fp32},
      {"bmm", in_fp32},
      {"bmm.dtype", product_in_other_type},
      {"histc", histc},
      {"log_sigmoid_backward", log_sigmoid_backward},
      {"log_sigmoid_forward", log_sigmoid},
      {"mm", in_fp32},
      {"mm.dtype", product_in_other_type},
      {"mm.dtype_out", product_in_other_type},
      {"mm.out", in_fp32},
      {"native_dropout", dropout},
      {"native_dropout_backward", dropout_backward},
      {"native_layer_norm", in_fp32},
      {"native_layer_norm_backward", layer_norm_backward},
  };
  const auto found = rules.find(name.substr(name.find("::") + 2));
  return found != rules.end() ? found->second : nullptr;
}

Tensors tensors_in(c10::ArrayRef<c10::IValue> values) {
  Tensors all;
  for (const c10::IValue& value : values) {
    if (value.isTensor()) all.push_back(value.toTensor());
    if (!value.isList()) continue;
    for (at::Tensor& each : tensors_in(value.toListRef())) all.push_back(std::move(each));
  }
  return all;
}

at::Generator generator_at(uint64_t seed, uint64_t offset) {
  std::seed_seq parts{seed, seed >> 32, offset, offset >> 32};
  return at::detail::createCPUGenerator(std::mt19937(parts)());
}

void expect_dense(Call& call, const char* name) {
  TORCH_CHECK(call.tensor(name).is_contiguous(), "the kernel reads ", name,
              " as dense, and it is not");
}

void expect_aligned(Call& call, const char* name) {
  const at::Tensor x = call.tensor(name);
  bool aligned = reinterpret_cast<uintptr_t>(x.const_data_ptr()) % 16 == 0;
  for (int64_t axis = 0; axis < x.dim(); ++axis) {
    aligned &= x.size(axis) == 1 || x.stride(axis) == 1 || x.stride(axis) * x.itemsize() % 16 == 0;
  }
  TORCH_CHECK(aligned, "the kernel loads ", name, " 16 bytes at a time, and it is not aligned so");
}

}  // namespace emulator
