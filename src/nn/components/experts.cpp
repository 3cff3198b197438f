#include "nn/components/experts.hpp"

#include <ATen/ops/arange.h>
#include <ATen/ops/bucketize.h>
#include <ATen/ops/stack.h>

#include "nn/functions.hpp"
#include "ops/experts.hpp"
#include "spec/lora.hpp"

namespace actorpp::nn {
namespace {

/// How a stack of matrices lies in its parameter.
enum class StackOrder : uint8_t { OutputsInputs, InputsOutputs, ExpertsLast };

/// As [experts, inputs, outputs].
at::Tensor factor_of(const at::Tensor& stack, StackOrder order) {
  if (order == StackOrder::ExpertsLast) return stack.permute({2, 1, 0}).contiguous();
  return order == StackOrder::InputsOutputs ? stack : stack.mT();
}

void add_stack_gradient(const at::Tensor& sums, StackOrder order, const at::Tensor& input,
                        const at::Tensor& gradient, const at::Tensor& ends) {
  if (order == StackOrder::OutputsInputs)
    return ops::add_grouped_products(sums, gradient, input, ends);
  if (order == StackOrder::InputsOutputs)
    return ops::add_grouped_products(sums, input, gradient, ends);
  const at::Tensor permuted = sums.permute({2, 1, 0});
  const at::Tensor dense = permuted.contiguous();
  ops::add_grouped_products(dense, input, gradient, ends);
  permuted.copy_(dense);
}

Variable grouped_product(Pass& pass, const Weight& stack, StackOrder order, const Variable& x,
                         const at::Tensor& ends, const Variable& addend) {
  Variable result{
      ops::grouped_matmul(x.value, factor_of(stack.dense(), order), ends, addend.value)};
  if (!x.requires_grad() && !addend.requires_grad() && !pass.learns(stack)) return result;
  pass.tape().record(
      result, [&stack, order, ends, input = pass.learns(stack) ? x.value : at::Tensor(),
               slot = x.slot, skip = addend.slot](Tape& tape, const at::Tensor& gradient) {
        tape.accumulate(skip, gradient);
        if (slot != no_slot) {
          tape.collected(slot) = ops::grouped_matmul(gradient, factor_of(stack.dense(), order).mT(),
                                                     ends, tape.collected(slot));
        }
        if (!input.defined()) return;
        tape.defer([&stack, order, input, gradient, ends] {
          add_stack_gradient(stack.gradient, order, input, gradient, ends);
        });
      });
  return result;
}

/// Each of `count` rows gets its expert's.
Variable bias_rows(Pass& pass, const Weight& bias, int64_t count, const at::Tensor& ends) {
  if (!bias.value.defined()) return {};
  const at::Tensor experts =
      at::bucketize(at::arange(count, ends.options()), ends, /*out_int32=*/true, /*right=*/true);
  Variable rows{bias.value.index_select(0, experts)};
  if (!pass.learns(bias)) return rows;
  pass.tape().record(rows, [sums = bias.gradient, ends](Tape& tape, const at::Tensor& gradient) {
    tape.defer([sums, gradient, ends] {
      ops::add_grouped_products(sums.unsqueeze(1), gradient.new_ones({gradient.size(0), 1}),
                                gradient, ends);
    });
  });
  return rows;
}

}  // namespace

Experts::Experts(const LayerWeights& weights, const ExpertsSpec& spec)
    : spec_(spec),
      gate_up_(find_stack(weights, spec.gate_up(), /*biased=*/true)),
      // The tensor workers' results are summed, so only the first adds this bias.
      down_(find_stack(weights, spec.down(), weights.spec().tensor_index == 0)),
      adapter_scale_(weights.spec().lora ? adapter_scale(*weights.spec().lora) : 1) {}

Experts::Stack Experts::find_stack(const LayerWeights& weights, const std::string& name,
                                   bool biased) {
  Stack stack{weights.at(name), biased ? weights.find(name + "_bias") : Weight{}};
  const auto& lora = weights.spec().lora;
  const std::string adapter =
      lora ? expert_adapter(*lora, weights.spec().layers[weights.layer()], name) : "";
  if (adapter.empty()) return stack;
  const int64_t experts = stack.weight.value.size(0);
  stack.lora_down = viewed(weights.at(adapter + ".lora_A.weight"), {experts, lora->rank, -1});
  stack.lora_up = viewed(weights.at(adapter + ".lora_B.weight"), {-1, lora->rank, experts});
  return stack;
}

Variable Experts::multiply(Pass& pass, const Stack& stack, const Variable& x,
                           const at::Tensor& ends) const {
  using enum StackOrder;
  Variable result =
      grouped_product(pass, stack.weight, spec_.clamped ? InputsOutputs : OutputsInputs, x, ends,
                      bias_rows(pass, stack.bias, x.value.size(0), ends));
  if (!stack.lora_down.value.defined()) return result;
  const Variable low = grouped_product(pass, stack.lora_down, OutputsInputs, x, ends, {});
  return grouped_product(pass, stack.lora_up, ExpertsLast, scale(pass, low, adapter_scale_), ends,
                         result);
}

Variable Experts::clamped_swiglu(Pass& pass, const Variable& x) const {
  struct Terms {
    at::Tensor raw_gate;
    at::Tensor raw_up;
    at::Tensor gate;
    at::Tensor up;  // plus 1
    at::Tensor sigmoid;
  };
  const auto terms_of = [clamped = *spec_.clamped](const at::Tensor& both) {
    const at::Tensor pairs =
        both.to(at::promoteTypes(both.scalar_type(), at::kFloat)).unflatten(1, {-1, 2});
    Terms terms{pairs.select(2, 0), pairs.select(2, 1)};
    terms.gate = terms.raw_gate.clamp_max(clamped.limit);
    terms.up = terms.raw_up.clamp(-clamped.limit, clamped.limit).add_(1);
    terms.sigmoid = terms.gate.mul(clamped.alpha).sigmoid_();
    return terms;
  };
  const Terms terms = terms_of(x.value);
  return record_function(
      pass, x, terms.gate.mul_(terms.sigmoid).mul_(terms.up).type_as(x.value),
      [terms_of, input = x.value, clamped = *spec_.clamped](const at::Tensor& gradient) {
        const Terms t = terms_of(input);
        const at::Tensor scaled = t.sigmoid.mul(gradient);
        const at::Tensor of_gate = t.sigmoid.neg()
                                       .add_(1)
                                       .mul_(t.gate)
                                       .mul_(clamped.alpha)
                                       .add_(1)
                                       .mul_(scaled)
                                       .mul_(t.up)
                                       .mul_(t.raw_gate.le(clamped.limit));
        const at::Tensor of_up = scaled.mul_(t.gate).mul_(t.raw_up.abs().le(clamped.limit));
        return at::stack({of_gate, of_up}, 2).flatten(1).type_as(input);
      });
}

Variable Experts::operator()(Pass& pass, const Variable& x, const at::Tensor& counts) const {
  const at::Tensor ends = counts.cumsum(0, at::kInt);
  const Variable both = multiply(pass, gate_up_, x, ends);
  const Variable inner =
      spec_.clamped ? clamped_swiglu(pass, both)
                    : activate(pass, both, activation_of(spec_.nonlinearity), /*gated=*/true);
  return multiply(pass, down_, inner, ends);
}

}  // namespace actorpp::nn
