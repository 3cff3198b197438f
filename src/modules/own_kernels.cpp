#include "modules/own_kernels.hpp"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward_ops.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_ops.h>
#include <ATen/ops/addmm_ops.h>
#include <ATen/ops/mm_ops.h>
#include <torch/library.h>

#include <cmath>
#include <optional>
#include <tuple>

#include "ops/ops.hpp"

namespace actorpp::modules {
namespace {

// Of the keys that LibTorch leaves to other libraries, the one that comes after autograd's.
constexpr c10::DispatchKey kernels_key = c10::DispatchKey::Fake;

c10::DispatchKeySet later_keys(c10::DispatchKeySet keys) {
  return keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kernels_key);
}

/// Dense tensors on the CPU, with no subclass or mode between us and LibTorch's kernel.
template <class... Tensors>
bool are_plain(c10::DispatchKeySet keys, int64_t dimensions, const Tensors&... tensors) {
  return later_keys(keys).highestPriorityTypeId() == c10::DispatchKey::CPU &&
         ((tensors.scalar_type() == at::kFloat && tensors.dim() == dimensions &&
           tensors.numel() > 0) &&
          ...);
}

/// Anything else is left to LibTorch, which also words the errors.
bool are_factors(c10::DispatchKeySet keys, const at::Tensor& a, const at::Tensor& b) {
  const auto is_dense = [](const at::Tensor& x) { return x.is_non_overlapping_and_dense(); };
  return are_plain(keys, 2, a, b) && a.size(1) == b.size(0) && is_dense(a) && is_dense(b);
}

at::Tensor own_mm(c10::DispatchKeySet keys, const at::Tensor& a, const at::Tensor& b) {
  if (!are_factors(keys, a, b)) return at::_ops::mm::redispatch(later_keys(keys), a, b);
  const c10::impl::ExcludeDispatchKeyGuard once(kernels_key);
  return ops::matmul(a, b);
}

at::Tensor own_addmm(c10::DispatchKeySet keys, const at::Tensor& bias, const at::Tensor& a,
                     const at::Tensor& b, const at::Scalar& beta, const at::Scalar& alpha) {
  if (!are_factors(keys, a, b) || !are_plain(keys, 1, bias) || bias.size(0) != b.size(1) ||
      !bias.is_contiguous() || beta.toComplexDouble() != 1.0 || alpha.toComplexDouble() != 1.0) {
    return at::_ops::addmm::redispatch(later_keys(keys), bias, a, b, beta, alpha);
  }
  const c10::impl::ExcludeDispatchKeyGuard once(kernels_key);
  return ops::matmul(a, b, bias);
}

/// LibTorch's operands are [samples, heads, tokens, width].
struct BatchedAttention {
  const at::Tensor& query;
  const at::Tensor& key;
  const at::Tensor& value;

  bool is_ours(c10::DispatchKeySet keys, double dropout, bool causal,
               const std::optional<at::Tensor>& mask) const {
    // With fewer queries than keys, LibTorch's causal mask starts at the other corner.
    return are_plain(keys, 4, query, key, value) && dropout == 0 && !(mask && mask->defined()) &&
           key.sizes() == value.sizes() && query.size(0) == key.size(0) &&
           query.size(1) % key.size(1) == 0 && query.size(3) == key.size(3) &&
           (!causal || query.size(2) == key.size(2));
  }
  ops::AttentionShape shape(bool causal, std::optional<double> scale) const {
    return {.query_lengths = std::vector<int64_t>(query.size(0), query.size(2)),
            .key_lengths = std::vector<int64_t>(key.size(0), key.size(2)),
            .causal = causal,
            .scale = scale.value_or(1 / std::sqrt(static_cast<double>(query.size(3))))};
  }
  ops::AttentionOperands operands() const { return {packed(query), packed(key), packed(value)}; }

  static at::Tensor packed(const at::Tensor& x) {
    const at::Tensor rows = x.transpose(1, 2).flatten(0, 1);
    return rows.stride(2) == 1 ? rows : rows.contiguous();
  }
  static at::Tensor batched(const at::Tensor& rows, const at::Tensor& like) {
    return rows.view({like.size(0), like.size(2), like.size(1), like.size(3)}).transpose(1, 2);
  }
};

std::tuple<at::Tensor, at::Tensor> own_attention(c10::DispatchKeySet keys, const at::Tensor& query,
                                                 const at::Tensor& key, const at::Tensor& value,
                                                 double dropout, bool causal,
                                                 const std::optional<at::Tensor>& mask,
                                                 std::optional<double> scale) {
  const BatchedAttention call{query, key, value};
  if (!call.is_ours(keys, dropout, causal, mask)) {
    return at::_ops::_scaled_dot_product_flash_attention_for_cpu::redispatch(
        later_keys(keys), query, key, value, dropout, causal, mask, scale);
  }
  const c10::impl::ExcludeDispatchKeyGuard once(kernels_key);
  const ops::Attended attended = ops::attention(call.operands(), call.shape(causal, scale));
  return {BatchedAttention::batched(attended.output, query),
          attended.statistics.view({query.size(1), query.size(0), query.size(2)}).transpose(0, 1)};
}

std::tuple<at::Tensor, at::Tensor, at::Tensor> own_attention_backward(
    c10::DispatchKeySet keys, const at::Tensor& gradient, const at::Tensor& query,
    const at::Tensor& key, const at::Tensor& value, const at::Tensor& output,
    const at::Tensor& log_sums, double dropout, bool causal, const std::optional<at::Tensor>& mask,
    std::optional<double> scale) {
  const BatchedAttention call{query, key, value};
  if (!call.is_ours(keys, dropout, causal, mask)) {
    return at::_ops::_scaled_dot_product_flash_attention_for_cpu_backward::redispatch(
        later_keys(keys), gradient, query, key, value, output, log_sums, dropout, causal, mask,
        scale);
  }
  const c10::impl::ExcludeDispatchKeyGuard once(kernels_key);
  const auto rows = [](const at::Tensor& x) {
    return BatchedAttention::packed(x).contiguous().flatten(1);
  };
  const auto empty_as = [](const at::Tensor& x) { return x.new_empty(x.sizes()); };
  const ops::AttentionOperands operands = call.operands();
  const ops::AttentionOperands of{empty_as(operands.query), empty_as(operands.key),
                                  empty_as(operands.value)};
  ops::attention_backward(rows(gradient), operands,
                          {rows(output), log_sums.transpose(0, 1).contiguous().flatten(1)},
                          call.shape(causal, scale), of);
  return {BatchedAttention::batched(of.query, query), BatchedAttention::batched(of.key, key),
          BatchedAttention::batched(of.value, value)};
}

c10::DispatchKeySet register_own_kernels() {
  // A LibTorch that has come to use the key keeps it, and its own kernels.
  if (c10::Dispatcher::singleton().hasBackendFallbackForDispatchKey(kernels_key)) return {};
  // Never destroyed, since the dispatcher may be gone by then.
  const auto library = [](const char* name) {
    return new torch::Library(torch::Library::IMPL, name, kernels_key, __FILE__, __LINE__);
  };
  static torch::Library* const others = library("_");
  static torch::Library* const aten = library("aten");
  others->fallback(torch::CppFunction::makeFallthrough());
  aten->impl("mm", TORCH_FN(own_mm));
  aten->impl("addmm", TORCH_FN(own_addmm));
  aten->impl("_scaled_dot_product_flash_attention_for_cpu", TORCH_FN(own_attention));
  aten->impl("_scaled_dot_product_flash_attention_for_cpu_backward",
             TORCH_FN(own_attention_backward));
  return c10::DispatchKeySet(kernels_key);
}

c10::DispatchKeySet own_kernels_keys() {
  static const c10::DispatchKeySet keys = register_own_kernels();
  return keys;
}

}  // namespace

OwnKernels::OwnKernels() : intercept_(own_kernels_keys()) {}

}  // namespace actorpp::modules
