#include <ATen/ops/_efficient_attention_backward.h>
#include <ATen/ops/_efficient_attention_forward.h>
#include <ATen/ops/_flash_attention_backward.h>
#include <ATen/ops/_flash_attention_forward.h>
#include <ATen/ops/_scaled_dot_product_cudnn_attention.h>
#include <ATen/ops/_scaled_dot_product_cudnn_attention_backward.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <limits>

#include "ops/cuda/attention_kernels.hpp"

namespace actorpp::ops::cuda {
namespace {

constexpr int64_t statistics_multiple = 32;

/// The operators' cu_seqlens and max_seqlen.
struct Boundaries {
  Boundaries(const std::vector<int64_t>& lengths, at::Device device)
      : longest(std::ranges::max(lengths)) {
    std::vector<int32_t> rows = {0};
    for (const int64_t length : lengths) rows.push_back(rows.back() + static_cast<int32_t>(length));
    starts = upload_numbers(rows, device);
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

// At max_seqlen_q = 1 flash attention regroups the heads, and lays its statistics out differently.
int64_t flash_longest(const Boundaries& queries) { return std::max<int64_t>(queries.longest, 2); }

// Flash attention counts the keys before a query's own.
std::optional<int64_t> keys_before(const AttentionShape& shape) {
  return shape.window > 0 ? std::optional(shape.window - 1) : std::nullopt;
}

// sdp::CustomMaskType: NoCustomMask, or CausalFromBottomRight.
int64_t mask_type(const AttentionShape& shape) { return shape.causal ? 2 : 0; }

// The memory-efficient operator has statistics [sequences, heads, a multiple of 32 queries], and
// its backward relies on infinity in the padding.
at::Tensor unpad_statistics(const at::Tensor& padded, std::span<const int64_t> lengths) {
  return PaddedRows(lengths, padded.size(2), padded.device()).unpad(padded.transpose(1, 2)).t();
}
at::Tensor pad_statistics(const at::Tensor& packed, std::span<const int64_t> lengths) {
  const int64_t length = at::round_up(std::ranges::max(lengths), statistics_multiple);
  return PaddedRows(lengths, length, packed.device())
      .pad(packed.t(), std::numeric_limits<double>::infinity())
      .transpose(1, 2)
      .clone(at::MemoryFormat::Contiguous);
}

// Between [rows, heads, width] and cuDNN's [sequences, heads, rows, width].
at::Tensor batched(const at::Tensor& x, const AttentionShape& shape) {
  return x.unflatten(0, {std::ssize(shape.query_lengths), -1}).transpose(1, 2);
}
at::Tensor packed(const at::Tensor& x) { return x.transpose(1, 2).flatten(0, 1); }

}  // namespace

// It takes grouped heads and strided rows as they are, and its causal mask ends at the last key.
Attended flash_attention(const AttentionOperands& operands, const AttentionShape& shape) {
  const auto [queries, keys] = boundaries_of(shape, operands.query.device());
  const auto result = at::_flash_attention_forward(
      operands.query, operands.key, operands.value, queries.starts, keys.starts,
      flash_longest(queries), keys.longest, /*dropout_p=*/0, shape.causal,
      /*return_debug_mask=*/false, shape.scale, keys_before(shape));
  return {std::get<0>(result), std::get<1>(result)};
}

AttentionOperands flash_attention_backward(const AttentionOperands& operands,
                                           const AttentionShape& shape,
                                           const AttentionResults& results) {
  const at::Tensor& query = operands.query;
  const auto [queries, keys] = boundaries_of(shape, query.device());
  const at::Tensor unread_seed = query.new_empty({2}, query.options().dtype(at::kUInt64));
  const auto [of_query, of_key, of_value] = at::_flash_attention_backward(
      results.output_gradient, query, operands.key, operands.value, results.output,
      results.statistics.contiguous(), queries.starts, keys.starts, flash_longest(queries),
      keys.longest, /*dropout_p=*/0, shape.causal, unread_seed, unread_seed, shape.scale,
      keys_before(shape));
  return {of_query, of_key, of_value};
}

Attended efficient_attention(const AttentionOperands& operands, const AttentionShape& shape) {
  const auto [queries, keys] = boundaries_of(shape, operands.query.device());
  const auto result = at::_efficient_attention_forward(
      operands.query.unsqueeze(0), operands.key.unsqueeze(0), operands.value.unsqueeze(0),
      /*bias=*/{}, queries.starts, keys.starts, queries.longest, keys.longest, /*dropout_p=*/0,
      mask_type(shape), /*compute_log_sumexp=*/true, shape.scale);
  return {std::get<0>(result).squeeze(0),
          unpad_statistics(std::get<1>(result), shape.query_lengths)};
}

AttentionOperands efficient_attention_backward(const AttentionOperands& operands,
                                               const AttentionShape& shape,
                                               const AttentionResults& results) {
  const auto [queries, keys] = boundaries_of(shape, operands.query.device());
  const at::Tensor unread_seed = at::empty({}, at::kLong);
  const auto [of_query, of_key, of_value, no_bias] = at::_efficient_attention_backward(
      results.output_gradient.unsqueeze(0), operands.query.unsqueeze(0), operands.key.unsqueeze(0),
      operands.value.unsqueeze(0), /*bias=*/{}, results.output.unsqueeze(0), queries.starts,
      keys.starts, queries.longest, keys.longest,
      pad_statistics(results.statistics, shape.query_lengths), /*dropout_p=*/0, unread_seed,
      unread_seed, mask_type(shape), /*bias_requires_grad=*/false, shape.scale);
  return {of_query.squeeze(0), of_key.squeeze(0), of_value.squeeze(0)};
}

Attended cudnn_attention(const AttentionOperands& operands, const AttentionShape& shape) {
  const auto result = at::_scaled_dot_product_cudnn_attention(
      batched(operands.query, shape), batched(operands.key, shape), batched(operands.value, shape),
      /*attn_bias=*/{}, /*compute_log_sumexp=*/true, /*dropout_p=*/0, shape.causal,
      /*return_debug_mask=*/false, shape.scale);
  // Its statistics are [sequences, heads, queries, 1].
  return {packed(std::get<0>(result)), std::get<1>(result).transpose(0, 1).flatten(1)};
}

AttentionOperands cudnn_attention_backward(const AttentionOperands& operands,
                                           const AttentionShape& shape,
                                           const AttentionResults& results) {
  const at::Tensor unread_seed = operands.query.new_empty({}, at::kLong);
  const at::Tensor statistics =
      batched(results.statistics.t().unsqueeze(2), shape).clone(at::MemoryFormat::Contiguous);
  const auto [of_query, of_key, of_value] = at::_scaled_dot_product_cudnn_attention_backward(
      batched(results.output_gradient.contiguous(), shape), batched(operands.query, shape),
      batched(operands.key, shape), batched(operands.value, shape), batched(results.output, shape),
      statistics, unread_seed, unread_seed, /*attn_bias=*/{}, /*cum_seq_q=*/{}, /*cum_seq_k=*/{},
      shape.query_lengths.front(), shape.key_lengths.front(), /*dropout_p=*/0, shape.causal,
      shape.scale);
  return {packed(of_query), packed(of_key), packed(of_value)};
}

}  // namespace actorpp::ops::cuda
