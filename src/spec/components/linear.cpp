#include <algorithm>
#include <cmath>

#include "spec/components/builder.hpp"
#include "spec/lora.hpp"
#include "spec/precision.hpp"

namespace actorpp {
namespace {

/// Removes the sections that cover `outputs` columns from the front, and joins them.
std::optional<ShardedDimension> take_sections(std::span<const ShardedDimension>& sections,
                                              int64_t outputs) {
  if (sections.empty()) return std::nullopt;
  ShardedDimension joined{.sharers = sections.front().sharers};
  for (; joined.whole < outputs; sections = sections.subspan(1)) {
    const Range run = sections.front().runs.front();
    joined.runs.push_back({joined.whole + run.first, run.count});
    joined.whole += sections.front().whole;
  }
  return joined;
}

/// Returns whether the projection has an adapter.
bool declare_projection(Builder& builder, const LinearSpec& linear, const Projection& part,
                        const ValueSpec& x, const std::optional<ShardedDimension>& outputs) {
  using enum ParameterRole;
  std::vector<int64_t> shape = {part.outputs, linear.inputs};
  if (linear.transposed) std::ranges::reverse(shape);
  builder.parameter(linear.tied ? Tied : Weight,
                    {part.module + ".weight", shape, Initializer::normal(part.deviation)},
                    outputs ? outputs : x.shard, outputs.has_value() == linear.transposed ? 1 : 0);
  if (linear.bias) builder.parameter(Weight, {part.module + ".bias", {part.outputs}}, outputs);

  const auto& lora = builder.spec().lora;
  if (!lora || !adapts(*lora, builder.layer().prefix + part.module)) return false;
  const Initializer kaiming{Initializer::Kind::Uniform, 1 / std::sqrt(linear.inputs)};
  builder.parameter(Adapter, {part.module + ".lora_A.weight", {lora->rank, linear.inputs}, kaiming},
                    x.shard, 1);
  builder.parameter(Adapter, {part.module + ".lora_B.weight", {part.outputs, lora->rank}}, outputs);
  builder.matmul(x.width, lora->rank, x.requires_grad, true);
  builder.matmul(lora->rank, outputs ? outputs->count() : part.outputs, true, true);
  builder.dropout(lora->dropout);
  return true;
}

/// Of one sample's `width` columns in fp8. The scales' blocks run along the tokens if `transposed`.
int64_t fp8_cast_bytes(const Builder& builder, int64_t width, bool transposed) {
  const int64_t tokens = builder.tokens();
  if (builder.spec().fp8.recipe != Topology::Fp8::Recipe::Blockwise) return tokens * width;
  const auto blocks = [](int64_t side) { return (side + fp8_block - 1) / fp8_block; };
  const int64_t scales = transposed ? blocks(tokens) * width : tokens * blocks(width);
  return tokens * width + scales * int64_t{sizeof(float)};
}

void declare_fp8(Builder& builder, const LinearSpec& linear, int64_t inputs, int64_t outputs) {
  const ModelSpec& spec = builder.spec();
  if (spec.fp8.recipe == Topology::Fp8::Recipe::Delayed) {
    builder.parameter(ParameterRole::Statistic,
                      {amax_history_name(spec, linear), {2, spec.fp8.amax_history}});
  }
  builder.load().fp8_weights += inputs * outputs;
  builder.load().fp8_flops += 2.0 * inputs * outputs * builder.tokens();
  // The output's gradient, its two casts, and the input's gradient.
  builder.temporaries(builder.bytes(outputs + inputs) + fp8_cast_bytes(builder, outputs, false) +
                      fp8_cast_bytes(builder, outputs, true));
}

void save_fp8_input(Builder& builder, const ValueSpec& x, int64_t outputs, bool bias) {
  // Gathered rows are saved as they came, and quantized again in W.
  const bool gathered = builder.is_sequence_parallel() && !x.shard;
  const int64_t input = gathered ? builder.bytes(x.width) : fp8_cast_bytes(builder, x.width, true);
  builder.saves(builder.local(x, input));
  builder.load().queued_bytes +=
      input + fp8_cast_bytes(builder, outputs, true) + (bias ? builder.bytes(outputs) : 0);
}

void save_input(Builder& builder, const ValueSpec& x, int64_t outputs, int64_t adapters) {
  const auto& lora = builder.spec().lora;
  const int64_t low_rank = lora ? adapters * lora->rank : 0;
  const bool drops = lora && lora->dropout > 0;  // each adapter then saves an input of its own
  const int64_t inputs = x.width * (drops ? adapters : 1);
  builder.saves(builder.bytes(low_rank));
  if (drops) builder.saves(builder.bytes(inputs));
  if (!drops && !x.saved) builder.saves(builder.local(x, builder.bytes(inputs)));
  builder.load().queued_bytes +=
      builder.bytes((x.queued && !drops ? 0 : inputs) + 2 * low_rank + outputs);
}

}  // namespace

int64_t LinearSpec::outputs() const {
  int64_t total = 0;
  for (const Projection& part : parts) total += part.outputs;
  return total;
}

ValueSpec LinearSpec::shared_input(Builder& builder, ValueSpec x) const {
  const auto& lora = builder.spec().lora;
  const auto is_adapted = [&](const Projection& part) {
    return adapts(*lora, builder.layer().prefix + part.module);
  };
  if (!lora || std::ranges::any_of(parts, is_adapted)) x.saved = x.queued = true;
  return x;
}

ValueSpec LinearSpec::declare(Builder& builder, const ValueSpec& x,
                              std::span<const ShardedDimension> sections) const {
  const ModelSpec& spec = builder.spec();
  builder.layer().linears.push_back(this);
  if (!x.in_region) {
    x.shard ? builder.reduce_from_tensor_parallel(outputs())
            : builder.copy_to_tensor_parallel(inputs);
  }

  int64_t adapters = 0;
  auto rest = sections;
  for (const Projection& part : parts) {
    if (declare_projection(builder, *this, part, x, take_sections(rest, part.outputs))) ++adapters;
  }
  const bool learns = !spec.lora || adapters > 0;
  const auto shard = take_sections(sections, outputs());
  const int64_t width = shard ? shard->count() : outputs();
  builder.matmul(x.width, width, x.requires_grad, !spec.lora);

  const bool in_fp8 = runs_in_fp8(spec, builder.layer(), *this);
  if (in_fp8) declare_fp8(builder, *this, x.width, width);
  // Delayed scaling needs most memory in its first step, which is in bf16.
  if (in_fp8 && !spec.lora && spec.fp8.recipe != Topology::Fp8::Recipe::Delayed) {
    save_fp8_input(builder, x, width, bias);
  } else if (learns) {
    save_input(builder, x, width, adapters);
  }
  return {width, x.requires_grad || learns, shard, /*saved=*/false, x.in_region};
}

}  // namespace actorpp
