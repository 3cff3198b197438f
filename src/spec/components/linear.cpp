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

/// What is trained of a linear's projections.
struct TrainedParts {
  int64_t weight_outputs = 0;  // of the trained weights, on this worker
  int64_t adapters = 0;
  bool bias = false;
};

void declare_projection(Builder& builder, const LinearSpec& linear, const Projection& part,
                        const ValueSpec& x, const std::optional<ShardedDimension>& outputs,
                        TrainedParts& trained) {
  using enum ParameterRole;
  const int64_t own_outputs = outputs ? outputs->count() : part.outputs;
  ParameterSpec weight{
      part.module + ".weight", {part.outputs, linear.inputs}, Initializer::normal(part.deviation)};
  if (linear.transposed) std::ranges::reverse(weight.shape);
  weight.quantized = linear.allows_nf4 && builder.layer().kind == LayerKind::Block;
  if (builder.parameter(linear.tied ? Tied : Weight, std::move(weight), outputs ? outputs : x.shard,
                        outputs.has_value() == linear.transposed ? 1 : 0)) {
    trained.weight_outputs += own_outputs;
  }
  if (linear.bias) {
    trained.bias |= builder.parameter(Weight, {part.module + ".bias", {part.outputs}}, outputs);
  }

  const auto& lora = builder.spec().lora;
  if (!lora || !adapts(*lora, builder.layer().prefix + part.module)) return;
  const Initializer kaiming{Initializer::Kind::Uniform, 1 / std::sqrt(linear.inputs)};
  builder.parameter(Adapter, {part.module + ".lora_A.weight", {lora->rank, linear.inputs}, kaiming},
                    x.shard, 1);
  builder.parameter(Adapter, {part.module + ".lora_B.weight", {part.outputs, lora->rank}}, outputs);
  builder.matmul(x.width, lora->rank, x.requires_grad, true);
  builder.matmul(lora->rank, own_outputs, true, true);
  builder.dropout(lora->dropout);
  ++trained.adapters;
  if (!lora->dora) return;
  builder.parameter(Adapter, {part.module + magnitude_suffix, {part.outputs}}, outputs);
  builder.elementwise(own_outputs, true);
  builder.saves(builder.bytes(own_outputs));
  if (lora->dropout > 0) builder.matmul(x.width, own_outputs, x.requires_grad, false);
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

void save_input(Builder& builder, const ValueSpec& x, int64_t outputs,
                const TrainedParts& trained) {
  const auto& lora = builder.spec().lora;
  const int64_t low_rank = lora ? trained.adapters * lora->rank : 0;
  // With dropout each adapter saves an input of its own.
  const int64_t dropped = lora && lora->dropout > 0 ? trained.adapters * x.width : 0;
  const bool saves_x = dropped == 0 || trained.weight_outputs > 0;
  builder.saves(builder.bytes(low_rank + dropped));
  if (saves_x && !x.saved) builder.saves(builder.local(x, builder.bytes(x.width)));
  builder.load().queued_bytes +=
      builder.bytes((saves_x && !x.queued ? x.width : 0) + dropped + 2 * low_rank + outputs);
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

  TrainedParts trained;
  auto rest = sections;
  for (const Projection& part : parts) {
    declare_projection(builder, *this, part, x, take_sections(rest, part.outputs), trained);
  }
  builder.end_product();
  const bool saves = trained.weight_outputs > 0 || trained.adapters > 0;
  const auto shard = take_sections(sections, outputs());
  const int64_t width = shard ? shard->count() : outputs();
  builder.matmul(x.width, trained.weight_outputs, x.requires_grad, true);
  builder.matmul(x.width, width - trained.weight_outputs, x.requires_grad, false);

  const bool in_fp8 = runs_in_fp8(spec, builder.layer(), *this);
  if (in_fp8) declare_fp8(builder, *this, x.width, width);
  // Delayed scaling needs most memory in its first step, which is in bf16.
  if (in_fp8 && trained.weight_outputs > 0 && spec.fp8.recipe != Topology::Fp8::Recipe::Delayed) {
    save_fp8_input(builder, x, width, bias);
  } else if (saves) {
    save_input(builder, x, width, trained);
  }
  return {width, x.requires_grad || saves || trained.bias, shard, /*saved=*/false, x.in_region};
}

}  // namespace actorpp
