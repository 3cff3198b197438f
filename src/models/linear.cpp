#include "models/linear.hpp"

#include <utility>

#include "models/functions.hpp"
#include "spec/precision.hpp"

namespace actorpp::models {
namespace {

Weight fused(const LayerWeights& weights, const std::string& prefix, const LinearShape& shape,
             const char* suffix) {
  std::vector<std::string> names;
  names.reserve(shape.parts.size());
  for (const Projection& part : shape.parts) names.push_back(prefix + part.module + suffix);
  return weights.joined(names);
}

Weight bias_of(const LayerWeights& weights, const std::string& prefix, const LinearShape& shape) {
  return shape.bias ? fused(weights, prefix, shape, ".bias") : Weight{};
}

}  // namespace

Product::Product(Weight weight, Weight bias, bool transposed)
    : weight_(std::move(weight)),
      bias_(std::move(bias)),
      transposed_(transposed),
      forward_matrix_(transposed ? weight_.value : weight_.value.t()),
      backward_matrix_(forward_matrix_.t()) {}

at::Tensor Product::input_to_save(const Pass& pass, const Variable& x) const {
  return pass.learns(weight_) ? x.value : at::Tensor();
}

Variable Product::operator()(Pass& pass, const Variable& x, const Variable& residual) const {
  const bool has_residual = residual.value.defined();
  Variable result{
      ops::matmul(x.value, forward_matrix_, has_residual ? residual.value : bias_.value), x.rows};
  if (has_residual && bias_.value.defined()) result.value.add_(bias_.value);
  if (!x.flows() && !residual.flows() && !pass.learns(weight_)) return result;

  pass.tape().record(result, [this, input = input_to_save(pass, x), slot = x.slot,
                              skip = residual.slot](Tape& tape, const at::Tensor& gradient) {
    tape.accumulate(skip, gradient);
    backward(tape, gradient, input, slot);
  });
  return result;
}

void Product::add_to(Pass& pass, const Variable& x, Variable& sum, int64_t first_column) const {
  const auto columns = [first_column, count = forward_matrix_.size(1)](const at::Tensor& whole) {
    return count == whole.size(1) ? whole : whole.narrow(1, first_column, count);
  };
  const at::Tensor target = columns(sum.value);
  ops::matmul_into(target, x.value, forward_matrix_, target);
  if (!x.flows() && !pass.learns(weight_)) return;

  pass.tape().record(sum, [this, columns, input = input_to_save(pass, x), slot = x.slot](
                              Tape& tape, const at::Tensor& gradient) {
    backward(tape, columns(gradient), input, slot);
  });
}

void Product::backward(Tape& tape, const at::Tensor& gradient, const at::Tensor& input,
                       int slot) const {
  if (slot != no_slot) {
    at::Tensor& total = tape.collected(slot);
    total = ops::matmul(gradient, backward_matrix_, total);
  }
  if (weight_.gradient.defined()) {
    tape.defer(
        [sum = weight_.gradient, left = transposed_ ? input : gradient,
         right = transposed_ ? gradient : input] { ops::matmul_into(sum, left.t(), right, sum); });
  }
  if (bias_.gradient.defined()) {
    tape.defer([sum = bias_.gradient, gradient] {
      sum.add_(gradient.sum(0, /*keepdim=*/false, sum.scalar_type()));
    });
  }
}

Linear::Linear(const LayerWeights& weights, const std::string& prefix, const LinearShape& shape)
    : product_(fused(weights, prefix, shape, ".weight"), bias_of(weights, prefix, shape),
               shape.transposed) {
  const ModelSpec& spec = weights.spec();
  if (weights.place().kind == LayerKind::Block && runs_in_fp8(spec, shape)) {
    fp8_.emplace(fused(weights, prefix, shape, ".weight"), bias_of(weights, prefix, shape),
                 shape.transposed, weights.find(amax_history_name(spec, prefix, shape)), spec.fp8);
  }
  const auto& lora = spec.lora;
  if (!lora) return;
  adapter_scale_ = lora->alpha / lora->rank;
  adapter_dropout_ = lora->dropout;
  int64_t column = 0;
  for (const Projection& part : shape.parts) {
    const std::string module = prefix + part.module;
    if (const Weight down = weights.find(module + ".lora_A.weight"); down.value.defined()) {
      adapters_.push_back({Product(down), Product(weights.at(module + ".lora_B.weight")), column});
    }
    column += part.outputs;
  }
}

Variable Linear::operator()(Pass& pass, const Variable& x, const Variable& residual) const {
  const bool in_fp8 = fp8_ && fp8_->can_multiply(x);
  Variable result = in_fp8 ? (*fp8_)(pass, x, residual) : product_(pass, x, residual);
  if (fp8_) fp8_->observe(pass, x, result);
  for (const Adapter& adapter : adapters_) {
    const Variable low = adapter.down(pass, dropout(pass, x, adapter_dropout_));
    adapter.up.add_to(pass, scale(pass, low, adapter_scale_), result, adapter.first_column);
  }
  return result;
}

}  // namespace actorpp::models
