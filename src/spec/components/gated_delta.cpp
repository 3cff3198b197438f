#include <array>

#include "base/delta_chunk.hpp"
#include "spec/components/builder.hpp"
#include "spec/precision.hpp"

namespace actorpp {

ValueSpec GatedDeltaSpec::declare(Builder& builder, const ValueSpec& x) const {
  const ModelSpec& spec = builder.spec();
  builder.limit_tensor_size(key_heads, "key heads of linear attention");
  builder.rules_out_ring("linear attention");
  const auto columns = [&](int64_t width) {
    return shard_heads(value_heads, key_heads, width, spec.tensor_index, spec.tensor_size);
  };
  const ShardedDimension keys = columns(key_width).keys;
  const ShardedDimension values = columns(value_width).queries;
  const ShardedDimension heads = columns(1).queries;
  ValueSpec all = builder.enter_tensor_parallel(x);
  bool requires_grad =
      input.declare(builder, all, std::array{keys, keys, values, values}).requires_grad;
  all = input.shared_input(builder, all);
  requires_grad |= rates.declare(builder, all, std::array{heads, heads}).requires_grad;

  ShardedDimension channels;
  for (const ShardedDimension& section : {keys, keys, values}) {
    const Range run = section.runs.front();
    channels.runs.push_back({channels.whole + run.first, run.count});
    channels.whole += section.whole;
  }
  const auto parameter = [&](const char* name, std::vector<int64_t> shape, Initializer initializer,
                             const ShardedDimension& shard) {
    builder.parameter(ParameterRole::Weight, {module + name, std::move(shape), initializer}, shard);
  };
  parameter(".conv1d.weight", {channels.whole, 1, kernel_size}, Initializer::normal(deviation),
            channels);
  parameter(".dt_bias", {value_heads}, {.value = 1}, heads);
  parameter(".A_log", {value_heads}, {Initializer::Kind::LogOfUniform, 16}, heads);

  const int64_t mixed = channels.count();
  for (const ActionKind phase : {ActionKind::Forward, ActionKind::BackwardInput}) {
    for (const int64_t width : {mixed + 2 * heads.count(), values.count()}) {
      builder.collective(Axis::Context, Collective::Kind::AllToAll, phase,
                         width * activation_bytes(spec));
    }
  }
  // Three products with the state, and those within a chunk.
  const int64_t per_head =
      3 * key_width * value_width + 2 * delta_chunk_rows * (key_width + value_width);
  const double flops = 2.0 * builder.tokens() * (heads.count() * per_head + mixed * kernel_size);
  builder.load().forward_flops += flops;
  if (requires_grad) {
    builder.load().backward_input_flops += 2 * flops;
    // The convolution's input and output, the output's gate twice, the rates, and the norm's
    // result.
    builder.saves(builder.bytes(2 * mixed + 3 * values.count() + 2 * heads.count()) +
                  builder.fp32_bytes(2 * heads.count()));
  }
  // The backward computes each chunk's state again, and a GPU's holds all chunks at once.
  builder.temporaries(
      builder.fp32_bytes(heads.count() * (2 * key_width * value_width / delta_chunk_rows +
                                          8 * (key_width + value_width + delta_chunk_rows))));
  norm.declare(builder, {values.count(), requires_grad, values});
  return output.declare(builder, {values.count(), requires_grad, values});
}

}  // namespace actorpp
