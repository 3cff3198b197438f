#include "nn/components/linear.hpp"

#include <algorithm>
#include <utility>

#include "nn/components/row_blocks.hpp"
#include "nn/functions.hpp"
#include "spec/lora.hpp"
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

at::Tensor Product::forward_matrix() const {
  return weight_.quantized ? weight_.dense().t() : forward_matrix_;
}

at::Tensor Product::product_with(const at::Tensor& x, const at::Tensor& addend) const {
  if (!weight_.value_blocks) return ops::matmul(x, forward_matrix(), addend);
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
    total =
        weight_.value_blocks
            ? multiply_by_blocks(gradient, weight_.value_blocks, weight_.value.size(1), total)
            : ops::matmul(gradient, weight_.quantized ? weight_.dense() : backward_matrix_, total);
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
  const auto& lora = weights.spec().lora;
  if (lora) {
    adapter_scale_ = adapter_scale(*lora);
    adapter_dropout_ = lora->dropout;
  }
  const auto stands_apart = [&](const Projection& one, const Projection& next) {
    const auto apart = [&](const char* suffix) {
      return !weights.in_one_bucket(one.module + suffix, next.module + suffix);
    };
    return (lora && lora->dora) || apart(".weight") || (spec.bias && apart(".bias"));
  };
  for (auto first = spec.parts.begin(); first != spec.parts.end();) {
    auto end = std::adjacent_find(first, spec.parts.end(), stands_apart);
    if (end != spec.parts.end()) ++end;
    add_fused(weights, spec, {first, end});
    first = end;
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
  Weight bias = biased ? joined(".bias") : Weight{};
  std::vector<Adapter> adapters;
  std::optional<Magnitude> magnitude;
  for (int64_t column = 0; const Projection& part : parts) {
    const std::string& module = part.module;
    if (const Weight down = weights.find(module + ".lora_A.weight"); down.value.defined()) {
      const Weight up = weights.at(module + ".lora_B.weight");
      adapters.push_back({Product(down), Product(up), column});
      if (model.lora->dora) {
        magnitude.emplace(Magnitude::Direction{weight, spec.transposed, down, up, adapter_scale_,
                                               /*row_parallel=*/shard && !by_columns},
                          weights.at(module + magnitude_suffix), std::exchange(bias, {}));
      }
    }
    column += weights.parameter(module + ".weight").shape[spec.transposed ? 1 : 0];
  }
  fused_.push_back(
      {Product(weight, bias, spec.transposed), {}, std::move(adapters), std::move(magnitude)});
  if (runs_in_fp8(model, model.layers[weights.layer()], spec)) {
    fused_.back().fp8.emplace(weight, bias, spec.transposed, by_columns,
                              weights.find(amax_history_name(model, spec)), model.fp8);
  }
}

Variable Linear::Fused::multiply(Pass& pass, const Variable& x, const Variable& residual) const {
  if (fp8 && fp8->can_multiply(x)) return (*fp8)(pass, x, residual);
  Variable result = product(pass, x, residual);
  if (fp8) fp8->observe(pass, x, result);
  return result;
}

void Linear::adapt(Pass& pass, const Adapter& adapter, const Variable& x, Variable& result) const {
  const Variable low = scale(pass, adapter.down(pass, x), adapter_scale_);
  adapter.up.add_to(pass, low, result, adapter.first_column);
}

Variable Linear::apply(Pass& pass, const Fused& fused, const Variable& x,
                       const Variable& residual) const {
  if (!fused.magnitude) {
    Variable result = fused.multiply(pass, x, residual);
    for (const Adapter& adapter : fused.adapters) {
      adapt(pass, adapter, dropout(pass, x, adapter_dropout_), result);
    }
    return result;
  }
  const Variable kept = dropout(pass, x, adapter_dropout_);
  Variable direction = fused.multiply(pass, kept, {});
  adapt(pass, fused.adapters.front(), kept, direction);
  Variable result = (*fused.magnitude)(pass, direction);
  // As in PEFT, what dropout took from the input goes through the base alone, and is not scaled.
  if (!kept.value.is_same(x.value)) {
    result = fused.multiply(pass, add(pass, x, scale(pass, kept, -1)), result);
  }
  return residual.value.defined() ? add(pass, result, residual) : result;
}

Variable Linear::operator()(Pass& pass, const Variable& x, const Variable& residual) const {
  Variable result;
  if (fused_.size() == 1) {
    result = apply(pass, fused_.front(), x, residual);
  } else {
    std::vector<Variable> parts;
    parts.reserve(fused_.size());
    for (const Fused& fused : fused_) parts.push_back(apply(pass, fused, x, {}));
    result = join(pass, parts, 1);
    if (residual.value.defined()) result = add(pass, result, residual);
  }
  result.first_column = first_column_;
  return result;
}

}  // namespace actorpp::nn
