#include "nn/components/attention_core.hpp"
#include "nn/components/norm.hpp"
#include "nn/functions.hpp"
#include "nn/model_layer.hpp"
#include "nn/parallel/split_linear.hpp"

namespace actorpp::nn {
namespace {

enum CacheEntry { OwnKeysValues, MemoryKeysValues, CacheEntries };

at::Tensor& cached(DecodeCache& cache, CacheEntry entry) {
  cache.tensors.resize(CacheEntries);
  return cache.tensors[entry];
}

class Attention final : public Branch {
 public:
  Attention(const LayerWeights& weights, const AttentionSpec& spec)
      : spec_(spec), input_(weights, spec.input), output_(weights, spec.output) {
    const HeadShards own = shard_heads(spec.heads, spec.key_heads, 1, weights.spec().tensor_index,
                                       weights.spec().tensor_size);
    core_ = {own.queries.runs.front(),
             own.keys.count(),
             spec.head_width,
             spec.causal,
             spec.scale,
             spec.dropout,
             spec.window};
    if (spec.rotary) core_.rotary.emplace(*spec.rotary);
    if (!spec.sinks.empty()) core_.sinks = weights.at(spec.sinks);
    if (spec.memory) memory_.emplace(weights, *spec.memory);
    if (spec.query_norm) query_norm_.emplace(weights, *spec.query_norm);
    if (spec.key_norm) key_norm_.emplace(weights, *spec.key_norm);
  }

  Variable forward(Pass& pass, const TensorRows& rows, const Variable& x,
                   const Variable& residual) const override {
    Variable gate;
    const Variable projected = prepare_heads(pass, column_parallel(pass, rows, input_, x), gate);
    Variable attended = memory_ ? to_memory(pass, projected) : to_itself(pass, projected);
    if (spec_.output_gate) attended = sigmoid_gate(pass, attended, gate);
    attended.first_column = core_.heads.first * spec_.head_width;
    return row_parallel(pass, rows, output_, attended, residual);
  }

 private:
  /// Takes out the output's `gate`, and normalizes the heads.
  Variable prepare_heads(Pass& pass, const Variable& projected, Variable& gate) const {
    if (!query_norm_ && !key_norm_ && !spec_.output_gate) return projected;
    const int64_t width = spec_.head_width;
    const int64_t queries = core_.heads.count * width;
    const int64_t keys = core_.key_heads * width;
    std::vector<Variable> parts =
        split_columns(pass, projected, {projected.value.size(1) - 2 * keys, keys, keys});
    if (spec_.output_gate) {
      const auto halves = split_columns(pass, reshape(pass, parts[0], 2 * width), {width, width});
      parts[0] = reshape(pass, halves[0], queries);
      gate = reshape(pass, halves[1], queries);
    }
    const auto normalize = [&](const Norm& norm, Variable& x) {
      x = reshape(pass, norm(pass, reshape(pass, x, width)), x.value.size(1));
    };
    if (query_norm_) normalize(*query_norm_, parts[0]);
    if (key_norm_) normalize(*key_norm_, parts[1]);
    return join(pass, parts, 1);
  }

  Variable to_itself(Pass& pass, const Variable& projected) const {
    const Variable bias = spec_.relative_bias ? pass.get(position_bias) : Variable{};
    DecodeCache* cache = pass.cache();
    if (cache == nullptr || !spec_.causal) return core_.to_itself(pass, projected, bias);

    core_.rotate(pass, projected, core_.heads.count + core_.key_heads);
    const at::Tensor keys_values = append_to_cache(
        cached(*cache, OwnKeysValues), cache->position,
        projected.value.slice(1, core_.heads.count * spec_.head_width), spec_.window);
    const Segment held{.count = keys_values.size(0)};
    return core_.attend(pass, projected, {keys_values, {&held, 1}}, bias);
  }

  Variable to_memory(Pass& pass, const Variable& queries) const {
    const auto project = [&] {
      return (*memory_)(pass, pass.get(encoder_output, pass.rows(value_names::lengths)));
    };
    if (pass.cache() == nullptr) return core_.attend(pass, queries, project());

    // When decoding, only the first call has the encoder's output.
    at::Tensor& keys_values = cached(*pass.cache(), MemoryKeysValues);
    if (!keys_values.defined()) keys_values = project().value;
    const Segment held{.count = keys_values.size(0)};
    return core_.attend(pass, queries, {keys_values, {&held, 1}});
  }

  AttentionSpec spec_;
  AttentionCore core_;
  Linear input_;
  Linear output_;
  std::optional<Linear> memory_;
  std::optional<Norm> query_norm_;
  std::optional<Norm> key_norm_;
};

}  // namespace

std::unique_ptr<Branch> instantiate(const LayerWeights& weights, const AttentionSpec& spec) {
  return std::make_unique<Attention>(weights, spec);
}

}  // namespace actorpp::nn
