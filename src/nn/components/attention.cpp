#include <algorithm>
#include <optional>
#include <utility>

#include "base/value_names.hpp"
#include "dsl/parallel.hpp"
#include "nn/components/norm.hpp"
#include "nn/components/positions.hpp"
#include "nn/functions.hpp"
#include "nn/model_layer.hpp"
#include "nn/parallel/context_attention.hpp"
#include "nn/parallel/split_linear.hpp"

namespace actorpp::nn {
namespace {

enum CacheEntry { OwnKeysValues, MemoryKeysValues, CacheEntries };

at::Tensor& cached(DecodeCache& cache, CacheEntry entry) {
  cache.tensors.resize(CacheEntries);
  return cache.tensors[entry];
}

/// Every row so far. The buffer doubles when full, so a token costs one row's copy on average.
at::Tensor append(DecodeCache& cache, const at::Tensor& rows) {
  at::Tensor& buffer = cached(cache, OwnKeysValues);
  const int64_t held = cache.position;
  const int64_t total = held + rows.size(0);
  if (!buffer.defined() || buffer.size(0) < total) {
    at::Tensor larger = rows.new_empty({std::max(total, 2 * held), rows.size(1)});
    if (held > 0) larger.narrow(0, 0, held).copy_(buffer.narrow(0, 0, held));
    buffer = std::move(larger);
  }
  buffer.narrow(0, held, rows.size(0)).copy_(rows);
  return buffer.narrow(0, 0, total);
}

at::Tensor uninitialized_like(const at::Tensor& tensor) { return tensor.new_empty(tensor.sizes()); }

/// A row of `queries` starts with its query heads, and a row of `keys_values` ends with its key
/// heads, then its value heads. In self-attention the two are one variable.
class Attention final : public Branch {
 public:
  Attention(const LayerWeights& weights, const AttentionSpec& spec)
      : spec_(spec), input_(weights, spec.input), output_(weights, spec.output) {
    const HeadShards own = shard_heads(spec.heads, spec.key_heads, 1, weights.spec().tensor_index,
                                       weights.spec().tensor_size);
    heads_ = own.queries.runs.front();
    key_heads_ = own.keys.count();
    if (spec.memory) memory_.emplace(weights, *spec.memory);
    if (spec.query_norm) query_norm_.emplace(weights, *spec.query_norm);
    if (spec.key_norm) key_norm_.emplace(weights, *spec.key_norm);
    if (spec.rotary) rotary_.emplace(*spec.rotary, spec.head_width);
  }

  Variable forward(Pass& pass, const TensorRows& rows, const Variable& x,
                   const Variable& residual) const override {
    const Variable projected = normalize_heads(pass, column_parallel(pass, rows, input_, x));
    Variable attended = memory_ ? to_memory(pass, projected) : to_itself(pass, projected);
    attended.first_column = heads_.first * spec_.head_width;
    return row_parallel(pass, rows, output_, attended, residual);
  }

 private:
  at::Tensor heads(const at::Tensor& rows, int64_t first, int64_t count) const {
    const int64_t width = spec_.head_width;
    return rows.as_strided({rows.size(0), count, width}, {rows.stride(0), width, 1},
                           rows.storage_offset() + first * width);
  }

  ops::AttentionOperands operands(const at::Tensor& queries, const at::Tensor& keys_values,
                                  const at::Tensor& bias) const {
    const int64_t first_key = keys_values.size(1) / spec_.head_width - 2 * key_heads_;
    return {heads(queries, 0, heads_.count), heads(keys_values, first_key, key_heads_),
            heads(keys_values, first_key + key_heads_, key_heads_), bias};
  }

  void rotate(const at::Tensor& projected, Rows rows, bool inverse) const {
    if (rotary_) (*rotary_)(heads(projected, 0, heads_.count + key_heads_), rows, inverse);
  }

  ops::AttentionShape shape_of(Pass& pass, Rows queries, Rows keys) const {
    return from_head({lengths_of(queries), lengths_of(keys), spec_.causal, spec_.scale,
                      pass.dropout(spec_.dropout, queries)},
                     heads_.first);
  }

  Variable normalize_heads(Pass& pass, const Variable& projected) const;
  Variable to_itself(Pass& pass, const Variable& projected) const;
  Variable to_memory(Pass& pass, const Variable& queries) const;
  Variable attend_over_context(Pass& pass, const Variable& projected) const;
  Variable attend(Pass& pass, const Variable& queries, const Variable& keys_values,
                  const Variable& bias = {}) const;

  AttentionSpec spec_;
  Range heads_;  // this worker's query heads
  int64_t key_heads_ = 0;
  Linear input_;
  Linear output_;
  std::optional<Linear> memory_;
  std::optional<Norm> query_norm_;
  std::optional<Norm> key_norm_;
  std::optional<Rotary> rotary_;
};

Variable Attention::normalize_heads(Pass& pass, const Variable& projected) const {
  if (!query_norm_ && !key_norm_) return projected;
  const int64_t keys = key_heads_ * spec_.head_width;
  std::vector<Variable> parts =
      split_columns(pass, projected, {heads_.count * spec_.head_width, keys, keys});
  const auto normalize = [&](const Norm& norm, Variable& x) {
    x = reshape(pass, norm(pass, reshape(pass, x, spec_.head_width)), x.value.size(1));
  };
  if (query_norm_) normalize(*query_norm_, parts[0]);
  if (key_norm_) normalize(*key_norm_, parts[1]);
  return join(pass, parts, 1);
}

Variable Attention::to_itself(Pass& pass, const Variable& projected) const {
  rotate(projected.value, projected.rows, /*inverse=*/false);
  if (pass.context_group() != nullptr) return attend_over_context(pass, projected);
  const Variable bias = spec_.relative_bias ? pass.get(position_bias) : Variable{};
  if (pass.cache() == nullptr || !spec_.causal) return attend(pass, projected, projected, bias);

  const at::Tensor keys_values =
      append(*pass.cache(), projected.value.slice(1, heads_.count * spec_.head_width));
  const Segment held{.count = keys_values.size(0)};
  return attend(pass, projected, {keys_values, {&held, 1}}, bias);
}

Variable Attention::to_memory(Pass& pass, const Variable& queries) const {
  const auto project = [&] {
    return (*memory_)(pass, pass.get(encoder_output, pass.rows(value_names::lengths)));
  };
  if (pass.cache() == nullptr) return attend(pass, queries, project());

  // When decoding, only the first call has the encoder's output.
  at::Tensor& keys_values = cached(*pass.cache(), MemoryKeysValues);
  if (!keys_values.defined()) keys_values = project().value;
  const Segment held{.count = keys_values.size(0)};
  return attend(pass, queries, {keys_values, {&held, 1}});
}

Variable Attention::attend_over_context(Pass& pass, const Variable& projected) const {
  const std::vector<Segment> samples = whole_samples(pass.integers(value_names::lengths));
  const bool in_ring =
      dsl::context_mode(pass.context().sequence_mode) == Topology::SequenceMode::RingAttention;
  ContextAttended attended = (in_ring ? attend_in_ring : attend_all_to_all)(
      *pass.context_group(), operands(projected.value, projected.value, {}),
      shape_of(pass, samples, samples));
  Variable result{attended.output, projected.rows};
  if (!projected.requires_grad()) return result;

  pass.tape().record(result, [this, backward = std::move(attended.backward),
                              rows = std::vector(projected.rows.begin(), projected.rows.end()),
                              width = projected.value.size(1),
                              slot = projected.slot](Tape& tape, const at::Tensor& gradient) {
    const at::Tensor of_projected = gradient.new_empty({gradient.size(0), width});
    backward(gradient, operands(of_projected, of_projected, {}));
    rotate(of_projected, rows, /*inverse=*/true);
    tape.accumulate(slot, of_projected);
  });
  return result;
}

Variable Attention::attend(Pass& pass, const Variable& queries, const Variable& keys_values,
                           const Variable& bias) const {
  ops::AttentionShape shape = shape_of(pass, queries.rows, keys_values.rows);
  ops::AttentionOperands given = operands(queries.value, keys_values.value, bias.value);
  ops::Attended attended = ops::attention(given, shape);
  Variable result{attended.output, queries.rows};
  if (!queries.requires_grad() && !keys_values.requires_grad() && !bias.requires_grad()) {
    return result;
  }

  pass.tape().record(result, [this, shape = std::move(shape), given = std::move(given),
                              attended = std::move(attended),
                              rows = std::vector(queries.rows.begin(), queries.rows.end()),
                              query_rows = queries.value, key_rows = keys_values.value,
                              query_slot = queries.slot, key_slot = keys_values.slot,
                              bias_slot = bias.slot](Tape& tape, const at::Tensor& gradient) {
    const bool fused = query_rows.is_same(key_rows);
    const at::Tensor of_queries = uninitialized_like(query_rows);
    const at::Tensor of_keys = fused ? of_queries : uninitialized_like(key_rows);
    const at::Tensor of_bias = bias_slot == no_slot ? at::Tensor() : uninitialized_like(given.bias);
    const ops::AttentionOperands into = operands(of_queries, of_keys, of_bias);
    if (fused && rotary_ && gradient.size(0) > 0) {
      const auto [cos, sin] = rotary_->angles(rows, gradient);
      ops::rotary_attention_backward(gradient, given, attended, shape, into, cos, sin);
    } else {
      ops::attention_backward(gradient, given, attended, shape, into);
    }
    if (!fused) tape.accumulate(key_slot, of_keys);
    tape.accumulate(query_slot, of_queries);
    tape.accumulate(bias_slot, of_bias);
  });
  return result;
}

}  // namespace

std::unique_ptr<Branch> instantiate(const LayerWeights& weights, const AttentionSpec& spec) {
  return std::make_unique<Attention>(weights, spec);
}

}  // namespace actorpp::nn
