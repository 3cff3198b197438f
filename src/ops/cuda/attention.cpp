#include "ops/cuda/attention.hpp"

#include <ATen/ops/constant_pad_nd.h>

#include <algorithm>
#include <optional>

#include "ops/cuda/attention_kernels.hpp"
#include "ops/cuda/kernel_table.hpp"
#include "ops/sequences.hpp"

namespace actorpp::ops::cuda {
namespace {

// These limits are those of LibTorch's sdp_utils.cpp.
constexpr int64_t width_multiple = 8;
constexpr int oldest_flash_capability = 80;
constexpr int newest_capability = 121;

// cuDNN compiles a kernel for each shape, so it gets only lengths that ragged data seldom has.
constexpr int64_t cudnn_length_multiple = 128;
constexpr int64_t cudnn_widest = 128;

struct Operator {
  decltype(&flash_attention) forward;
  decltype(&flash_attention_backward) backward;
  bool takes_groups = true;  // of query heads that share a key head
};

bool are_equal(std::span<const int64_t> lengths) {
  return std::ranges::adjacent_find(lengths, std::not_equal_to()) == lengths.end();
}

bool suits_cudnn(const AttentionOperands& operands, const AttentionShape& shape) {
  const int64_t queries = shape.query_lengths.front();
  const int64_t keys = shape.key_lengths.front();
  return kernels_for(operands.query).has_cudnn_attention && shape.window == 0 &&
         operands.query.size(2) <= cudnn_widest && are_equal(shape.query_lengths) &&
         are_equal(shape.key_lengths) && (queries == keys || !shape.causal) &&
         (queries | keys) % cudnn_length_multiple == 0;
}

/// None for what LibTorch's operators cannot do.
std::optional<Operator> operator_for(const AttentionOperands& operands,
                                     const AttentionShape& shape) {
  const at::Tensor& query = operands.query;
  const int capability = device_of(query.device()).compute_capability();
  if (operands.bias.defined() || shape.dropout.probability > 0 || capability > newest_capability ||
      query.numel() == 0 || operands.key.numel() == 0) {
    return std::nullopt;
  }
  // Wider heads need the shared memory of an A100 or an H100 in the backward.
  const int64_t widest = capability == 80 || capability == 90 ? 256 : 192;
  if (query.itemsize() != 2 || capability < oldest_flash_capability || query.size(2) > widest) {
    if (shape.window > 0) return std::nullopt;
    return Operator{efficient_attention, efficient_attention_backward, false};
  }
  if (suits_cudnn(operands, shape)) {
    return Operator{cudnn_attention, cudnn_attention_backward};
  }
  return Operator{flash_attention, flash_attention_backward};
}

/// [rows, heads, width] with zeros up to a multiple of 8 columns, which change no product.
at::Tensor aligned(const at::Tensor& x) {
  const int64_t lacking = at::round_up(x.size(2), width_multiple) - x.size(2);
  if (lacking > 0) return at::constant_pad_nd(x, {0, lacking}).contiguous();
  const bool fine = x.stride(2) == 1 && (x.stride(0) | x.stride(1)) % width_multiple == 0 &&
                    reinterpret_cast<uintptr_t>(x.const_data_ptr()) % 16 == 0;
  return fine ? x : x.clone(at::MemoryFormat::Contiguous);
}

/// A call in the form that attention_kernels.hpp asks for.
class Prepared {
 public:
  Prepared(const AttentionOperands& given, const AttentionShape& given_shape, bool takes_groups)
      : shape(given_shape), width_(given.query.size(2)) {
    const auto has_empty = [](const auto& lengths) { return std::ranges::count(lengths, 0) > 0; };
    if (has_empty(shape.query_lengths) || has_empty(shape.key_lengths)) drop_empty(given);
    if (empty()) return;
    if (!takes_groups) group_ = given.query.size(1) / given.key.size(1);
    operands = {queries(given.query), keys(given.key), keys(given.value)};
  }

  bool empty() const { return shape.query_lengths.empty(); }

  at::Tensor queries(const at::Tensor& x) const { return aligned(query_rows_.select(x)); }
  at::Tensor statistics(const at::Tensor& x) const { return query_rows_.select(x.t()).t(); }
  at::Tensor restore_queries(const at::Tensor& x) const {
    return query_rows_.restore(x.narrow(2, 0, width_));
  }
  at::Tensor restore_statistics(const at::Tensor& x) const {
    return query_rows_.restore(x.t()).t();
  }
  at::Tensor restore_keys(const at::Tensor& x) const {
    const at::Tensor by_key_head = group_ > 1 ? x.unflatten(1, {-1, group_}).sum(2) : x;
    return key_rows_.restore(by_key_head.narrow(2, 0, width_));
  }

  AttentionShape shape;
  AttentionOperands operands;

 private:
  at::Tensor keys(const at::Tensor& x) const {
    const at::Tensor rows = aligned(key_rows_.select(x));
    return group_ > 1 ? rows.unsqueeze(2).expand({-1, -1, group_, -1}).contiguous().flatten(1, 2)
                      : rows;
  }

  // A short sample leaves some chunks of ring attention without a row.
  void drop_empty(const AttentionOperands& given) {
    AttentionShape rest{.causal = shape.causal, .scale = shape.scale, .window = shape.window};
    std::vector<int64_t> queries;
    std::vector<int64_t> keys;
    for (const Sequence& sequence : sequences_of(shape)) {
      if (sequence.queries == 0 || sequence.keys == 0) continue;
      rest.query_lengths.push_back(sequence.queries);
      rest.key_lengths.push_back(sequence.keys);
      for (int64_t row = 0; row < sequence.queries; ++row)
        queries.push_back(sequence.first_query + row);
      for (int64_t row = 0; row < sequence.keys; ++row) keys.push_back(sequence.first_key + row);
    }
    shape = std::move(rest);
    if (empty()) return;
    query_rows_ = {queries, given.query.size(0), given.query.device()};
    key_rows_ = {keys, given.key.size(0), given.key.device()};
  }

  int64_t width_;
  int64_t group_ = 1;  // copies of each key head
  RowSelection query_rows_;
  RowSelection key_rows_;
};

}  // namespace

Attended attention(const AttentionOperands& operands, const AttentionShape& shape) {
  const at::Tensor& query = operands.query;
  const std::optional<Operator> chosen = operator_for(operands, shape);
  if (!chosen) return kernels_for(query).attention(operands, shape);
  const Prepared call(operands, shape, chosen->takes_groups);
  if (call.empty()) return reference::attention(operands, shape);
  const Attended result = chosen->forward(call.operands, call.shape);
  return {call.restore_queries(result.output).contiguous().flatten(1),
          call.restore_statistics(result.statistics)};
}

void attention_backward(const at::Tensor& gradient, const AttentionOperands& operands,
                        const Attended& attended, const AttentionShape& shape,
                        const AttentionOperands& gradients, const at::Tensor& cos,
                        const at::Tensor& sin) {
  const KernelTable& kernels = kernels_for(operands.query);
  const std::optional<Operator> chosen = operator_for(operands, shape);
  if (!chosen) {
    kernels.attention_backward(gradient, operands, attended, shape, gradients);
    if (cos.defined()) kernels.copy_gradients(gradients, gradients, cos, sin);
    return;
  }
  const Prepared call(operands, shape, chosen->takes_groups);
  if (call.empty()) {
    return reference::attention_backward(gradient, operands, attended, shape, gradients);
  }
  const at::IntArrayRef sizes = operands.query.sizes();
  const AttentionOperands found = chosen->backward(
      call.operands, call.shape,
      {call.queries(attended.output.reshape(sizes)).contiguous(),
       call.statistics(attended.statistics), call.queries(gradient.reshape(sizes))});
  kernels.copy_gradients({call.restore_queries(found.query), call.restore_keys(found.key),
                          call.restore_keys(found.value)},
                         gradients, cos, sin);
}

}  // namespace actorpp::ops::cuda
