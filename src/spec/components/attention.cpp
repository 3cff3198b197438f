#include <algorithm>
#include <array>

#include "dsl/parallel.hpp"
#include "spec/components/builder.hpp"
#include "spec/precision.hpp"

namespace actorpp {
namespace {

/// As src/ops/cuda/ runs it. `queries` and `keys` are this worker's columns.
int64_t attention_temporaries(const Builder& builder, bool own_kernel, int64_t queries,
                              int64_t keys) {
  const int64_t gradients = builder.bytes(2 * queries + 2 * keys);
  if (own_kernel) return gradients;
  // LibTorch's operators make their own, also with a key head for each query head, and the queries'
  // in fp32.
  return gradients + builder.bytes(3 * queries + 2 * keys) + builder.fp32_bytes(queries);
}

void declare_context_collectives(Builder& builder, int64_t queries, int64_t keys) {
  using enum Collective::Kind;
  const int64_t element = activation_bytes(builder.spec());
  const bool ring =
      dsl::context_mode(builder.parallel().sequence_mode) == Topology::SequenceMode::RingAttention;
  for (const ActionKind phase : {ActionKind::Forward, ActionKind::BackwardInput}) {
    if (ring) {
      builder.collective(Axis::Context, RingPass, phase, 2 * keys * element);
    } else {
      builder.collective(Axis::Context, AllToAll, phase, (queries + 2 * keys) * element);
      builder.collective(Axis::Context, AllToAll, phase, queries * element);
    }
  }
  // The gradients of the keys and values follow them round the ring, in fp32.
  const int64_t gradients = 2 * keys * int64_t{sizeof(float)};
  if (ring)
    builder.collective(Axis::Context, RingPass, ActionKind::BackwardInput, gradients,
                       /*in_fp32=*/true);
}

/// What lies between attention's projections.
struct AttentionCore {
  int64_t queries = 0;  // this worker's columns
  int64_t keys = 0;
  int64_t head_width = 0;
  bool causal = true;
  int64_t window = 0;
  bool own_kernel = false;

  /// Returns whether it saves its result. An all-to-all saves the one from before its exchange.
  bool declare(Builder& builder, bool requires_grad) const {
    const int context = builder.parallel().sequence;
    const bool trades_heads =
        dsl::context_mode(builder.parallel().sequence_mode) == Topology::SequenceMode::AllToAll;
    // Every worker needs a key head.
    const int64_t held_keys = trades_heads ? std::max(keys, context * head_width) : keys;
    declare_context_collectives(builder, queries, held_keys);

    const auto length = static_cast<double>(builder.spec().seq_len);
    const double reach = window > 0 ? std::min<double>(window, length) : length;
    if (reach < length) builder.rules_out_ring("sliding windows");
    const double seen = causal ? reach - reach * (reach - 1) / (2 * length) : length;
    const double flops = 4 * seen * queries * builder.tokens();
    builder.load().forward_flops += flops;
    builder.load().attention_flops +=
        4 * (causal ? reach * (length - reach / 2) : length * length) / context * queries;
    if (requires_grad) {
      builder.load().backward_input_flops += 2 * flops;
      builder.saves(builder.bytes(2 * queries + 2 * held_keys) +
                    builder.fp32_bytes(queries / head_width));
    }
    builder.temporaries(attention_temporaries(builder, own_kernel, queries, held_keys));
    return requires_grad && !trades_heads;
  }
};

}  // namespace

ValueSpec AttentionSpec::declare(Builder& builder, const ValueSpec& x) const {
  const ModelSpec& spec = builder.spec();
  builder.attention_heads(heads);
  builder.dropout(dropout);
  if (rotary) builder.rotary(*rotary);
  // One parameter cannot hold both a worker's own heads and a replicated one.
  if (!memory && input.parts.size() == 1) builder.limit_tensor_size(key_heads, "key heads");
  const auto columns = [&](int64_t width) {
    return shard_heads(heads, key_heads, width, spec.tensor_index, spec.tensor_size);
  };
  const HeadShards own = columns(head_width);
  const std::array sections = {output_gate ? columns(2 * head_width).queries : own.queries,
                               own.keys, own.keys};
  bool requires_grad = input.declare(builder, x, sections).requires_grad;
  if (memory) {
    requires_grad |= memory->declare(builder, *builder.encoder_output, std::span(sections).last(2))
                         .requires_grad;
  }
  const int64_t queries = own.queries.count();
  const int64_t keys = own.keys.count();
  if (query_norm) query_norm->declare(builder, {queries, requires_grad, own.queries});
  if (key_norm) key_norm->declare(builder, {keys, requires_grad, own.keys});
  if (!sinks.empty()) {
    const Initializer initializer = Initializer::normal(output.parts.front().deviation);
    builder.parameter(ParameterRole::Weight, {sinks, {heads}, initializer}, columns(1).queries);
  }
  const bool saved =
      AttentionCore{queries, keys, head_width, causal, window, dropout > 0 || relative_bias}
          .declare(builder, requires_grad);
  if (output_gate && requires_grad) builder.saves(builder.bytes((saved ? 1 : 2) * queries));
  return output.declare(builder, {queries, requires_grad, own.queries, saved && !output_gate});
}

ValueSpec LatentAttentionSpec::declare(Builder& builder, const ValueSpec& x) const {
  const ModelSpec& spec = builder.spec();
  builder.attention_heads(heads);
  builder.dropout(dropout);
  builder.rotary(rotary);
  const auto columns = [&](int64_t width) {
    return shard_heads(heads, heads, width, spec.tensor_index, spec.tensor_size).queries;
  };
  ValueSpec all = builder.enter_tensor_parallel(x);
  const bool latent_gradient = down.declare(builder, all).requires_grad;
  all = down.shared_input(builder, all);
  // The latents' norms save views of a product that has the rotated key too.
  if (latent_gradient) builder.saves(builder.bytes(rotary.width));
  const auto latent = [&](const NormSpec& norm) {
    return norm.declare(builder,
                        {.width = norm.width, .requires_grad = latent_gradient, .in_region = true});
  };
  bool requires_grad = queries
                           .declare(builder, query_norm ? latent(*query_norm) : all,
                                    std::array{columns(unrotated_width + rotary.width)})
                           .requires_grad;
  requires_grad |=
      keys_values
          .declare(builder, latent(key_norm), std::array{columns(unrotated_width + value_width)})
          .requires_grad;
  const int64_t padded = columns(head_width()).count();
  const bool saved = AttentionCore{padded, padded, head_width(), true, 0, dropout > 0}.declare(
      builder, requires_grad);
  const ShardedDimension values = columns(value_width);
  return output.declare(
      builder, {values.count(), requires_grad, values, saved && value_width == head_width()});
}

}  // namespace actorpp
