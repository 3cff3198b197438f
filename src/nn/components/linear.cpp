#include "nn/components/linear.hpp"

#include <algorithm>
#include <utility>

#include "nn/components/row_blocks.hpp"
#include "nn/functions.hpp"
#include "spec/precision.hpp"

namespace actorpp::nn {

Product::Product(Weight weight, Weight bias, bool transposed)
    : weight_(std::move(weight)),
      bias_(std::move(bias)),
      transposed_(transposed),
      forward_matrix_(transposed ? weight_.value : weight_.value.t()),
      backward_matrix_(forward_matrix_.t()) {}

at::Tensor Product::input_to_save(const Pass& pass, const Variable& x) const {
  return pass.learns(weight_) ? x.value : at::Tensor();
}

at::Tensor Product::product_with(const at::Tensor& x, const at::Tensor& addend) const {
  if (!weight_.value_blocks) return ops::matmul(x, forward_matrix_, addend);
  const at::Tensor product = multiply_transposed(x, weight_.value_blocks, weight_.value.size(0));
  return addend.defined() ? product.add_(addend) : product;
}

Variable Product::operator()(Pass& pass, const Variable& x, const Variable& residual) const {
  const bool has_residual = residual.value.defined();
  Variable result{product_with(x.value, has_residual ? residual.value : bias_.value), x.rows};
  if (has_residual && bias_.value.defined()) result.value.add_(bias_.value);
  if (!x.requires_grad() && !residual.requires_grad() && !pass.learns(weight_)) return result;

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
  if (!x.requires_grad() && !pass.learns(weight_)) return;

  pass.tape().record(sum, [this, columns, input = input_to_save(pass, x), slot = x.slot](
                              Tape& tape, const at::Tensor& gradient) {
    backward(tape, columns(gradient), input, slot);
  });
}

void Product::backward(Tape& tape, const at::Tensor& gradient, const at::Tensor& input,
                       int slot) const {
  if (slot != no_slot) {
    at::Tensor& total = tape.collected(slot);
    total = weight_.value_blocks
                ? multiply_by_blocks(gradient, weight_.value_blocks, weight_.value.size(1), total)
                : ops::matmul(gradient, backward_matrix_, total);
  }
  if (weight_.gradient_blocks) {
    tape.defer([this, gradient, input] { add_product(weight_.gradient_blocks, gradient, input); });
  } else if (weight_.gradient.defined()) {
    tape.defer(
        [sum = weight_.gradient, left = transposed_ ? input : gradient,
         right = transposed_ ? gradient : input] { ops::matmul_into(sum, left.t(), right, sum); });
  }
  if (bias_.gradient.defined()) {
    tape.defer([sum = bias_.gradient, gradient] { ops::add_rows(sum, gradient); });
  }
}

Linear::Linear(const LayerWeights& weights, const LinearSpec& spec) {
  const auto& parts = spec.parts;
  const auto rest = std::ranges::find_if(parts, [&](const Projection& part) {
    return !weights.in_one_bucket(parts.front().module + ".weight", part.module + ".weight");
  });
  add_fused(weights, spec, {parts.begin(), rest});
  if (rest != parts.end()) add_fused(weights, spec, {rest, parts.end()});

  const auto& lora = weights.spec().lora;
  if (!lora) return;
  adapter_scale_ = lora->alpha / lora->rank;
  adapter_dropout_ = lora->dropout;
  int64_t column = 0;
  for (const Projection& part : parts) {
    const std::string& module = part.module;
    if (const Weight down = weights.find(module + ".lora_A.weight"); down.value.defined()) {
      adapters_.push_back({Product(down), Product(weights.at(module + ".lora_B.weight")), column});
    }
    column += weights.parameter(module + ".weight").shape[spec.transposed ? 1 : 0];
  }
}

void Linear::add_fused(const LayerWeights& weights, const LinearSpec& spec,
                       std::span<const Projection> parts) {
  const auto joined = [&](const char* suffix) {
    std::vector<std::string> names;
    names.reserve(parts.size());
    for (const Projection& part : parts) names.push_back(part.module + suffix);
    return weights.joined(names);
  };
  const ModelSpec& model = weights.spec();
  const auto& shard = weights.parameter(parts.front().module + ".weight").shard;
  const bool by_columns = shard && shard->runs.contains(spec.transposed ? 1 : 0);
  if (by_columns && fused_.empty()) first_column_ = shard->runs.begin()->second.front().first;
  // A row-parallel linear's results are summed, so only the first worker adds the bias.
  const bool biased = spec.bias && (!shard || by_columns || model.tensor_index == 0);
  const Weight weight = joined(".weight");
  const Weight bias = biased ? joined(".bias") : Weight{};
  fused_.push_back({Product(weight, bias, spec.transposed)});
  if (runs_in_fp8(model, model.layers[weights.layer()], spec)) {
    fused_.back().fp8.emplace(weight, bias, spec.transposed, by_columns,
                              weights.find(amax_history_name(model, spec)), model.fp8);
  }
}

Variable Linear::Fused::operator()(Pass& pass, const Variable& x, const Variable& residual) const {
  if (fp8 && fp8->can_multiply(x)) return (*fp8)(pass, x, residual);
  Variable result = product(pass, x, residual);
  if (fp8) fp8->observe(pass, x, result);
  return result;
}

Variable Linear::multiply(Pass& pass, const Variable& x, const Variable& residual) const {
  if (fused_.size() == 1) return fused_.front()(pass, x, residual);
  const Variable both = join(pass, {fused_[0](pass, x, {}), fused_[1](pass, x, {})}, 1);
  return residual.value.defined() ? add(pass, both, residual) : both;
}

Variable Linear::operator()(Pass& pass, const Variable& x, const Variable& residual) const {
  Variable result = multiply(pass, x, residual);
  result.first_column = first_column_;
  for (const Adapter& adapter : adapters_) {
    const Variable low = adapter.down(pass, dropout(pass, x, adapter_dropout_));
    adapter.up.add_to(pass, scale(pass, low, adapter_scale_), result, adapter.first_column);
  }
  return result;
}

}  // namespace actorpp::nn
