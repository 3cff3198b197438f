#include "spec/components/builder.hpp"

#include <numeric>
#include <utility>

#include "dsl/parallel.hpp"
#include "spec/architecture.hpp"
#include "spec/lora.hpp"
#include "spec/parameter_groups.hpp"
#include "spec/precision.hpp"

namespace actorpp {

namespace {

void divide(ParameterSpec& parameter, int dimension, const ShardedDimension& held) {
  if (!parameter.shard) parameter.shard = Shard{parameter.shape};
  parameter.shard->runs[dimension] = held.runs;
  parameter.shape[dimension] = held.count();
}

}  // namespace

Builder::Builder(ModelSpec& spec, const Topology::Parallel& parallel)
    : spec_(spec),
      parallel_(parallel),
      row_shards_(dsl::tensor_mode(parallel.sequence_mode) == Topology::SequenceMode::None
                      ? 1
                      : spec.tensor_size) {}

BucketTable Builder::declare_layers() {
  ValueSpec hidden;
  for (layer_ = 0; layer_ < std::ssize(spec_.layers); ++layer_) {
    load() = {};
    layer().linears.clear();
    hidden.requires_grad |= spec_.layer_forces_gradient(layer_);
    hidden = std::visit([&](const auto& root) { return root.declare(*this, hidden); },
                        spec_.architecture->layers[layer_]);
    finish_layer(hidden);
  }
  return std::move(buckets_);
}

void Builder::finish_layer(const ValueSpec& hidden) {
  LayerLoad& own = load();
  own.temporary_bytes = std::max<int64_t>(0, own.temporary_bytes - own.saved_bytes);
  // By layer, so a layer that trains only some adapters may send less than it declares.
  const bool has_backward = own.backward_input_flops + own.backward_weight_flops > 0;
  std::erase_if(own.collectives, [&](const Collective& each) {
    if (each.phase == ActionKind::BackwardWeight) return own.backward_weight_flops == 0;
    return each.phase == ActionKind::BackwardInput && !has_backward;
  });
  if (layer().kind == LayerKind::Head) return;

  if (spec_.ends_stack(layer_)) {
    encoder_output.reset();
    position_bias_width = 0;
  }
  const int64_t ids = layer_ < spec_.encoder_layers ? 2 : 1;  // targets, and the decoder's tokens
  const int64_t others = tokens() * ids * int64_t{sizeof(int64_t)} + bytes(position_bias_width) +
                         2 * router_columns * int64_t{sizeof(float)};
  const int64_t streams = encoder_output ? 2 : 1;
  own.output_bytes = streams * local(hidden, bytes(hidden.width)) + others;
  // In fp8 a row has one more byte, its scale.
  own.sent_bytes = spec_.fp8.communication
                       ? streams * local(hidden, tokens() * (hidden.width + 1)) + others
                       : own.output_bytes;
}

int64_t Builder::bytes(int64_t width) const { return tokens() * width * activation_bytes(spec_); }

int64_t Builder::local(const ValueSpec& x, int64_t size) const {
  return x.shard || x.in_region ? size : (size + row_shards_ - 1) / row_shards_;
}

void Builder::apply_settings(ParameterRole role, ParameterSpec& parameter) const {
  using enum ParameterRole;
  if (role == Statistic || role == RouterBias) return;
  const std::vector names =
      role == Tied ? spec_.architecture->tied_names() : std::vector{parameter.name};
  const auto is_saved = [&](const std::string& name) { return saves_whole(*spec_.lora, name); };
  parameter.saved_with_adapter =
      spec_.lora && !parameter.adapter && std::ranges::any_of(names, is_saved);
  const bool is_base = spec_.lora && !parameter.in_adapter_file();
  const Topology::ParameterGroup group = group_of(spec_.optimizer, names);
  parameter.frozen = is_base || group.frozen;
  parameter.quantized &= is_base && spec_.quantize == Topology::Quantize::Nf4;
  // Muon takes each expert's matrix by itself. Their biases and adapters are no such matrices.
  const bool is_matrix =
      role != ExpertAdapter && parameter.shape.size() == (role == Expert ? 3 : 2);
  parameter.update = update_settings(
      spec_.optimizer, group,
      is_matrix && !parameter.frozen && spec_.layers[layer_].kind == LayerKind::Block);
}

bool Builder::parameter(ParameterRole role, ParameterSpec parameter,
                        const std::optional<ShardedDimension>& shard, int dimension) {
  parameter.name.insert(0, layer().prefix);
  parameter.adapter = role == ParameterRole::Adapter || role == ParameterRole::ExpertAdapter;
  const std::string& optional = spec_.architecture->optional_prefix;
  const bool stored_by_transformers = !parameter.adapter && role != ParameterRole::Statistic;
  if (stored_by_transformers && !optional.empty() && parameter.name.starts_with(optional)) {
    parameter.aliases.push_back(parameter.name.substr(optional.size()));
  }
  for (std::string& name : parameter.published_as) name.insert(0, layer().prefix);
  const bool divided = shard && spec_.tensor_size > 1;
  if (divided) divide(parameter, dimension, *shard);
  apply_settings(role, parameter);
  const bool trained = !parameter.frozen;
  if (parameter.quantized) dequantized_ += parameter.elements() * activation_bytes(spec_);
  buckets_.add(layer_, role, std::move(parameter), divided ? &*shard : nullptr);
  return trained;
}

bool Builder::expert_parameter(ParameterRole role, ParameterSpec parameter, ExpertDimension stacked,
                               const std::optional<ShardedDimension>& shard, int dimension) {
  if (spec_.expert_size > 1) {
    const Range own = split_range(spec_.experts, spec_.expert_index, spec_.expert_size);
    ShardedDimension held;
    for (int64_t outer = 0; outer < stacked.outer; ++outer) {
      held.runs.push_back(
          {(outer * spec_.experts + own.first) * stacked.inner, own.count * stacked.inner});
    }
    divide(parameter, stacked.dimension, held);
  }
  return this->parameter(role, std::move(parameter), shard, dimension);
}

void Builder::end_product() {
  load().dequantized_bytes = std::max(load().dequantized_bytes, std::exchange(dequantized_, 0));
}

void Builder::experts(const MoeSpec& moe) {
  layer().moe = &moe;
  spec_.experts = moe.router.experts;
  if (spec_.balance == Topology::Moe::Balance::Sample) router_columns += spec_.experts;
}

void Builder::rotary(const RotaryPositions& positions) {
  if (positions.long_rope) spec_.short_positions = positions.long_rope->original_positions;
}

void Builder::limit_tensor_size(int64_t count, std::string_view things) {
  if (count < spec_.tensor_limit.count) spec_.tensor_limit = {count, things};
}

void Builder::attention_heads(int64_t heads) {
  limit_tensor_size(heads, "attention heads");
  spec_.attention_heads = std::gcd(spec_.attention_heads, heads);
}

void Builder::elementwise(int64_t width, bool requires_grad) {
  constexpr double flops_per_element = 4;
  const double flops = flops_per_element * tokens() * width;
  load().forward_flops += flops;
  if (requires_grad) load().backward_input_flops += flops;
}

void Builder::matmul(int64_t inputs, int64_t outputs, bool input_gradient, bool weight_gradient) {
  const double flops = 2.0 * inputs * outputs * tokens();
  load().forward_flops += flops;
  if (input_gradient) load().backward_input_flops += flops;
  if (weight_gradient) load().backward_weight_flops += flops;
}

// The backward has freed whatever the layer saves after this point, so finish_layer subtracts it.
void Builder::temporaries(int64_t taken_bytes) {
  const int64_t hidden_gradient = local({}, bytes(spec_.architecture->embedding().width));
  load().temporary_bytes =
      std::max(load().temporary_bytes, taken_bytes + load().saved_bytes + hidden_gradient);
}

void Builder::collective(Axis axis, Collective::Kind kind, ActionKind phase, int64_t token_bytes,
                         bool in_fp32) {
  const int size = axis == Axis::Tensor   ? spec_.tensor_size
                   : axis == Axis::Expert ? spec_.expert_size
                                          : parallel_.sequence;
  if (size == 1) return;
  load().collectives.push_back({axis, kind, phase, token_bytes, in_fp32});
}

ValueSpec Builder::enter_tensor_parallel(ValueSpec x) {
  using enum Collective::Kind;
  const int64_t size = x.width * activation_bytes(spec_);
  collective(Axis::Tensor, is_sequence_parallel() ? ReduceScatter : AllReduce,
             ActionKind::BackwardInput, size);
  if (is_sequence_parallel()) collective(Axis::Tensor, AllGather, ActionKind::Forward, size);
  x.in_region = true;
  return x;
}

void Builder::copy_to_tensor_parallel(int64_t width) {
  enter_tensor_parallel({width});
  if (!is_sequence_parallel()) return;
  // A worker saves only its own rows, so the weights' gradients gather the input again.
  collective(Axis::Tensor, Collective::Kind::AllGather, ActionKind::BackwardWeight,
             width * activation_bytes(spec_));
}

void Builder::reduce_from_tensor_parallel(int64_t width) {
  using enum Collective::Kind;
  const int64_t size = width * activation_bytes(spec_);
  collective(Axis::Tensor, is_sequence_parallel() ? ReduceScatter : AllReduce, ActionKind::Forward,
             size);
  if (is_sequence_parallel()) collective(Axis::Tensor, AllGather, ActionKind::BackwardInput, size);
}

}  // namespace actorpp
