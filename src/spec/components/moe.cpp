#include <cmath>

#include "spec/components/builder.hpp"
#include "spec/lora.hpp"
#include "spec/precision.hpp"

namespace actorpp {
namespace {

/// Returns whether it saves x.
bool declare_router(Builder& builder, const RouterSpec& router, const ValueSpec& x) {
  const Initializer normal = Initializer::normal(router.deviation);
  ParameterSpec weight{router.module + ".weight", {router.experts, x.width}, normal};
  if (!router.published_module.empty()) weight.published_as = {router.published_module + ".weight"};
  const bool learns = builder.parameter(ParameterRole::Weight, std::move(weight));
  if (router.bias) {
    builder.parameter(ParameterRole::Weight, {router.module + ".bias", {router.experts}, normal});
  }
  if (router.sigmoid) {
    builder.parameter(ParameterRole::RouterBias, {router.choice_bias(), {router.experts}});
  }
  builder.matmul(x.width, router.experts, x.requires_grad, learns);
  if (learns) {
    builder.saves(builder.bytes(x.width));
    builder.load().queued_bytes += builder.bytes(x.width + router.experts);
  }
  if (x.requires_grad) builder.saves(builder.fp32_bytes(router.experts));
  return learns;
}

/// One stacked matrix, for rows that are each one token's in one expert.
struct StackedMatrix {
  std::string name;
  int64_t inputs = 0;
  int64_t outputs = 0;
  std::optional<ShardedDimension> own_inputs;  // one of the two is set
  std::optional<ShardedDimension> own_outputs;
  std::vector<std::string> published_as;

  /// Returns whether its result requires a gradient.
  bool declare(Builder& builder, const MoeSpec& moe, bool requires_grad) const {
    using enum ParameterRole;
    const int64_t experts = moe.router.experts;
    const bool transposed = moe.experts.clamped.has_value();
    const bool learns = builder.expert_parameter(
        Expert,
        {.name = name,
         .shape = {experts, transposed ? inputs : outputs, transposed ? outputs : inputs},
         .initializer = Initializer::normal(moe.experts.deviation),
         .published_as = published_as,
         .quantized = true},
        {}, own_outputs ? own_outputs : own_inputs, own_outputs.has_value() == transposed ? 2 : 1);
    if (transposed) {
      builder.expert_parameter(Expert, {name + "_bias", {experts, outputs}}, {}, own_outputs, 1);
    }
    const int64_t rows = moe.router.top_k;  // for each token, if the load is even
    const int64_t in = own_inputs ? own_inputs->count() : inputs;
    const int64_t out = own_outputs ? own_outputs->count() : outputs;
    const auto& lora = builder.spec().lora;
    builder.matmul(in, rows * out, requires_grad, learns);
    builder.end_product();
    builder.load().expert_flops += 2.0 * in * rows * out * builder.tokens();

    const std::string adapter = lora ? expert_adapter(*lora, builder.layer(), name) : "";
    if (!learns && adapter.empty()) return requires_grad;
    const int64_t rank = adapter.empty() ? 0 : lora->rank;
    if (rank > 0) {
      const Initializer kaiming{Initializer::Kind::Uniform, 1 / std::sqrt(inputs)};
      builder.expert_parameter(ExpertAdapter,
                               {adapter + ".lora_A.weight", {experts * rank, inputs}, kaiming},
                               {.inner = rank}, own_inputs, 1);
      builder.expert_parameter(ExpertAdapter,
                               {adapter + ".lora_B.weight", {outputs, rank * experts}},
                               {.dimension = 1, .outer = rank}, own_outputs, 0);
      builder.matmul(in, rows * rank, requires_grad, true);
      builder.matmul(rank, rows * out, true, true);
    }
    builder.saves(builder.bytes(rows * (in + rank)));
    builder.load().queued_bytes += builder.bytes(rows * (in + 2 * rank + out));
    return true;
  }
};

/// Returns whether the experts' results require a gradient.
bool declare_experts(Builder& builder, const MoeSpec& moe, bool requires_grad) {
  const ModelSpec& spec = builder.spec();
  const ExpertsSpec& experts = moe.experts;
  builder.limit_tensor_size(experts.inner, "columns of an expert");
  const ShardedDimension inner = shard_columns(experts.inner, spec.tensor_index, spec.tensor_size);
  const auto [first, count] = inner.runs.front();
  ShardedDimension both{2 * experts.inner, {{first, count}, {experts.inner + first, count}}};
  if (experts.clamped) both.runs = {{2 * first, 2 * count}};

  StackedMatrix gate_up{experts.gate_up(), experts.width, 2 * experts.inner, {}, both};
  StackedMatrix down{experts.down(), experts.inner, experts.width, inner};
  if (const auto& names = experts.published_as; !names.empty()) {
    gate_up.published_as = {names[0], names[1]};
    down.published_as = {names[2]};
  }
  const int64_t rows = moe.router.top_k;
  requires_grad = gate_up.declare(builder, moe, requires_grad);
  builder.elementwise(rows * 2 * count, requires_grad);
  if (requires_grad) builder.saves(builder.bytes(rows * 2 * count));
  builder.temporaries(builder.bytes(rows * (3 * count + experts.width)));
  return down.declare(builder, moe, requires_grad);
}

}  // namespace

ValueSpec MoeSpec::declare(Builder& builder, const ValueSpec& x) const {
  builder.experts(*this);
  ValueSpec all = builder.enter_tensor_parallel(x);
  const bool saved = declare_router(builder, router, all);
  bool requires_grad = declare_experts(builder, *this, x.requires_grad);

  const int64_t routed = router.top_k * x.width;
  for (const ActionKind phase : {ActionKind::Forward, ActionKind::BackwardInput}) {
    for (int way = 0; way < 2; ++way) {  // to the experts, and back
      builder.collective(Axis::Expert, Collective::Kind::AllToAll, phase,
                         routed * activation_bytes(builder.spec()));
    }
  }
  builder.elementwise(routed, requires_grad);
  // For each choice its expert, its row among the experts' and its weight, and the expert's result.
  if (requires_grad) builder.saves(builder.fp32_bytes(router.top_k * 5));
  if (x.requires_grad) builder.saves(builder.bytes(routed));
  builder.temporaries(builder.bytes((builder.spec().expert_size > 1 ? 3 : 1) * routed));

  all.saved = all.queued = saved;
  if (shared) {
    requires_grad |= shared->declare(builder, all).requires_grad;
    all = shared->input.shared_input(builder, all);
  }
  if (shared_gate) requires_grad |= shared_gate->declare(builder, all).requires_grad;
  if (shared_gate && requires_grad) builder.saves(builder.bytes(x.width + 1));
  builder.reduce_from_tensor_parallel(x.width);
  return {x.width, requires_grad};
}

}  // namespace actorpp
