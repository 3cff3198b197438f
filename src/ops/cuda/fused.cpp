#include "ops/cuda/fused.hpp"

#include <ATen/ops/_flash_attention_backward.h>
#include <ATen/ops/_flash_attention_forward.h>
#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/_fused_rms_norm.h>
#include <ATen/ops/_fused_rms_norm_backward.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/native_layer_norm.h>
#include <ATen/ops/native_layer_norm_backward.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros_like.h>

#include <algorithm>

#include "device/device.hpp"

namespace actorpp::ops::cuda {
namespace {

/// Where each sequence's rows start, and where the last ends.
struct Boundaries {
  Boundaries(const std::vector<int64_t>& lengths, at::Device device)
      : longest(std::ranges::max(lengths)) {
    std::vector<int32_t> rows = {0};
    for (const int64_t length : lengths) rows.push_back(rows.back() + static_cast<int32_t>(length));
    starts = upload(at::tensor(rows, at::kInt), device);
  }

  int64_t longest;
  at::Tensor starts;
};

std::pair<Boundaries, Boundaries> boundaries_of(const AttentionShape& shape, at::Device device) {
  const Boundaries queries(shape.query_lengths, device);
  return {queries, shape.key_lengths == shape.query_lengths
                       ? queries
                       : Boundaries(shape.key_lengths, device)};
}

}  // namespace

Normalized norm(NormKind kind, const at::Tensor& x, const at::Tensor& weight,
                const at::Tensor& bias, double epsilon) {
  const int64_t width = x.size(1);
  if (kind == NormKind::Layer) {
    const auto [output, mean, factor] = at::native_layer_norm(x, width, weight, bias, epsilon);
    return {output, at::cat({mean, factor}, 1)};
  }
  const auto [output, factor] = at::_fused_rms_norm(x, width, weight, epsilon);
  if (bias.defined()) output.add_(bias);
  return {output, at::cat({at::zeros_like(factor), factor}, 1)};
}

NormGradients norm_backward(NormKind kind, const at::Tensor& gradient, const at::Tensor& x,
                            const at::Tensor& weight, const at::Tensor& statistics,
                            const at::Tensor& addend) {
  // The kernels read these as dense, unchecked.
  const at::Tensor dense = gradient.contiguous();
  const at::Tensor factor = statistics.narrow(1, 1, 1).contiguous();
  const int64_t width = x.size(1);
  NormGradients result;
  if (kind == NormKind::Layer) {
    // Only the bias's shape and type are read, which are the weight's.
    std::tie(result.input, result.weight, result.bias) =
        at::native_layer_norm_backward(dense, x, width, statistics.narrow(1, 0, 1).contiguous(),
                                       factor, weight, weight, {true, true, true});
    result.bias = result.bias.to(at::kFloat);
  } else {
    std::tie(result.input, result.weight) =
        at::_fused_rms_norm_backward(dense, x, width, factor, weight, {true, true});
  }
  result.weight = result.weight.to(at::kFloat);
  if (addend.defined()) result.input.add_(addend);
  return result;
}

bool takes_attention(const AttentionOperands& operands, const AttentionShape& shape) {
  const at::Tensor& query = operands.query;
  if (query.scalar_type() != at::kBFloat16 || !device_of(query.device()).has_flash_attention()) {
    return false;
  }
  // With one query in every sequence, the kernel lays its statistics out differently.
  return !operands.bias.defined() && shape.dropout.probability == 0 && query.size(2) % 8 == 0 &&
         query.size(2) <= 256 && query.size(0) > std::ssize(shape.query_lengths) &&
         std::ranges::min(shape.query_lengths) > 0 && std::ranges::min(shape.key_lengths) > 0;
}

// It takes grouped heads and strided rows as they are, and its causal mask ends at the last key.
Attended attention(const AttentionOperands& operands, const AttentionShape& shape) {
  const auto [queries, keys] = boundaries_of(shape, operands.query.device());
  const auto result = at::_flash_attention_forward(
      operands.query, operands.key, operands.value, queries.starts, keys.starts, queries.longest,
      keys.longest, /*dropout_p=*/0, shape.causal, /*return_debug_mask=*/false, shape.scale);
  return {std::get<0>(result).flatten(1), std::get<1>(result)};
}

void attention_backward(const at::Tensor& gradient, const AttentionOperands& operands,
                        const Attended& attended, const AttentionShape& shape,
                        const AttentionOperands& gradients) {
  const at::Tensor& query = operands.query;
  const auto [queries, keys] = boundaries_of(shape, query.device());
  const at::Tensor unread_seed = query.new_empty({2}, query.options().dtype(at::kUInt64));
  const auto [of_query, of_key, of_value] = at::_flash_attention_backward(
      gradient.reshape(query.sizes()), query, operands.key, operands.value,
      attended.output.view(query.sizes()), attended.statistics, queries.starts, keys.starts,
      queries.longest, keys.longest, /*dropout_p=*/0, shape.causal, unread_seed, unread_seed,
      shape.scale);
  gradients.query.copy_(of_query);
  gradients.key.copy_(of_key);
  gradients.value.copy_(of_value);
}

void adamw(const at::Tensor& weight, const at::Tensor& gradient, const at::Tensor& average,
           const at::Tensor& square_average, const UpdateRule& rule, const AdamRule& adam) {
  const at::Tensor update = weight.new_full({}, static_cast<double>(adam.update));
  std::optional<at::Tensor> divisor;
  if (rule.gradient_scale != 1) divisor = weight.new_full({}, 1 / rule.gradient_scale);
  at::_fused_adamw_({weight}, {gradient}, {average}, {square_average}, {}, {update}, rule.lr,
                    adam.beta1, adam.beta2, rule.weight_decay, adam.epsilon, /*amsgrad=*/false,
                    /*maximize=*/false, divisor);
  gradient.zero_();
}

at::Tensor sum_of_squares(const at::Tensor& flat) {
  return at::linalg_vector_norm(flat).to(at::kDouble).square_();
}

}  // namespace actorpp::ops::cuda
