#include <algorithm>
#include <array>

#include "dsl/parallel.hpp"
#include "spec/components/builder.hpp"
#include "spec/precision.hpp"

namespace actorpp {
namespace {

/// As src/ops/cuda/ runs it. `queries` and `keys` are this worker's columns.
int64_t attention_temporaries(const Builder& builder, const AttentionSpec& attention,
                              int64_t queries, int64_t keys) {
  const int64_t gradients = builder.bytes(2 * queries + 2 * keys);
  if (attention.dropout > 0 || attention.relative_bias) return gradients;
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

}  // namespace

ValueSpec AttentionSpec::declare(Builder& builder, const ValueSpec& x) const {
  const ModelSpec& spec = builder.spec();
  builder.attention_heads(heads);
  builder.dropout(dropout);
  const HeadShards own =
      shard_heads(heads, key_heads, head_width, spec.tensor_index, spec.tensor_size);
  const std::array sections = {own.queries, own.keys, own.keys};
  bool requires_grad = input.declare(builder, x, sections).requires_grad;
  if (memory) {
    requires_grad |= memory->declare(builder, *builder.encoder_output, std::span(sections).last(2))
                         .requires_grad;
  }
  const int64_t queries = own.queries.count();
  int64_t keys = own.keys.count();
  if (query_norm) query_norm->declare(builder, {queries, requires_grad, own.queries});
  if (key_norm) key_norm->declare(builder, {keys, requires_grad, own.keys});

  const int context = builder.parallel().sequence;
  if (dsl::context_mode(builder.parallel().sequence_mode) == Topology::SequenceMode::AllToAll) {
    keys = std::max(keys, context * head_width);  // every worker needs a key head
  }
  declare_context_collectives(builder, queries, keys);

  const auto length = static_cast<double>(spec.seq_len);
  const double flops = 4 * (causal ? (length + 1) / 2 : length) * queries * builder.tokens();
  builder.load().forward_flops += flops;
  builder.load().attention_flops += (causal ? 2 : 4) * length * length / context * queries;
  if (requires_grad) {
    builder.load().backward_input_flops += 2 * flops;
    builder.saves(builder.bytes(2 * queries + 2 * keys) + builder.fp32_bytes(queries / head_width));
  }
  builder.temporaries(attention_temporaries(builder, *this, queries, keys));
  return output.declare(builder, {queries, requires_grad, own.queries, /*saved=*/requires_grad});
}

}  // namespace actorpp
