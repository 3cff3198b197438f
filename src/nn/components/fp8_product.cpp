#include "nn/components/fp8_product.hpp"

#include <c10/util/ScopeExit.h>

#include <stdexcept>
#include <utility>

#include "nn/parallel/tensor_rows.hpp"
#include "spec/precision.hpp"

namespace actorpp::nn {
namespace {

constexpr at::ScalarType forward_type = at::kFloat8_e4m3fn;

}  // namespace

at::ScalarType gradient_type(const Topology::Fp8& fp8) {
  return fp8.format == Topology::Fp8::Format::Hybrid ? at::kFloat8_e5m2 : forward_type;
}

Fp8Product::Fp8Product(Weight weight, Weight bias, bool transposed, bool by_columns, Weight history,
                       const Topology::Fp8& fp8)
    : weight_(std::move(weight)),
      bias_(std::move(bias)),
      transposed_(transposed),
      by_columns_(by_columns),
      history_(std::move(history)),
      blockwise_(fp8.recipe == Topology::Fp8::Recipe::Blockwise),
      types_{forward_type, gradient_type(fp8)} {
  if (weight_.revision == nullptr || (history_.value.defined() && history_.revision == nullptr)) {
    throw std::invalid_argument("fp8 needs buckets that count their revisions");
  }
}

bool Fp8Product::can_multiply(const Variable& x) const {
  return x.value.size(0) > 0 && (!history_.value.defined() || *history_.revision > 0);
}

Variable Fp8Product::operator()(Pass& pass, const Variable& x, const Variable& residual) const {
  cast_weight_if_changed();
  const auto afterwards = c10::make_scope_exit([this] { drop_cast_if_resharded(); });
  const bool regathers = by_columns_ && is_sequence_parallel(pass.context());
  const ops::Fp8Matrix input =
      cast(Input, x.value,
           {.transposed = pass.learns(weight_) && !regathers,
            .observed = pass.learns(history_) ? observed(Input) : at::Tensor()});
  const bool has_residual = residual.value.defined();
  Variable result{ops::scaled_product({x.value.size(0), weight_.value.size(transposed_ ? 1 : 0)},
                                      x.value.scalar_type(), input.plain, forward_matrix_,
                                      has_residual ? residual.value : bias_.value, /*fast=*/true),
                  x.rows};
  if (has_residual && bias_.value.defined()) result.value.add_(bias_.value);
  if (!x.requires_grad() && !residual.requires_grad() && !pass.learns(weight_)) return result;
  SavedInput saved{input.transposed, pass.learns(weight_) && regathers ? x.value : at::Tensor()};
  pass.tape().record(result, [this, saved = std::move(saved), slot = x.slot, skip = residual.slot](
                                 Tape& tape, const at::Tensor& gradient) {
    tape.accumulate(skip, gradient);
    backward(tape, gradient, saved, slot);
  });
  return result;
}

void Fp8Product::backward(Tape& tape, const at::Tensor& gradient, const SavedInput& input,
                          int slot) const {
  const bool learns = weight_.gradient.defined();
  if (slot == no_slot && !learns) return;
  if (slot != no_slot) cast_weight_if_changed();
  const auto afterwards = c10::make_scope_exit([this] { drop_cast_if_resharded(); });
  const ops::Fp8Matrix of_output =
      cast(Gradient, gradient,
           {.plain = slot != no_slot, .transposed = learns, .observed = observed(Gradient)});
  if (slot != no_slot) {
    at::Tensor& total = tape.collected(slot);
    total = ops::scaled_product({gradient.size(0), weight_.value.size(transposed_ ? 0 : 1)},
                                gradient.scalar_type(), of_output.plain, backward_matrix_, total);
  }
  if (learns) {
    tape.defer([this, left = of_output.transposed, input] {
      const ops::Scaled right =
          input.gathered.defined()
              ? cast(Input, input.gathered, {.plain = false, .transposed = true}).transposed
              : input.transposed;
      const at::Tensor& sum = weight_.gradient;
      ops::scaled_product_into(sum, transposed_ ? right : left, transposed_ ? left : right, sum);
    });
  }
  if (bias_.gradient.defined()) {
    tape.defer([sum = bias_.gradient, gradient] { ops::add_rows(sum, gradient); });
  }
}

void Fp8Product::observe(Pass& pass, const Variable& x, Variable& result) const {
  if (!pass.learns(history_) || x.value.size(0) == 0) return;
  const auto note = [this](Operand operand, const at::Tensor& values) {
    observed(operand).clamp_min_(ops::maxima(values).max());
  };
  note(Input, x.value);
  if (!result.requires_grad()) return;
  pass.tape().record(result,
                     [note](Tape&, const at::Tensor& gradient) { note(Gradient, gradient); });
}

at::Tensor Fp8Product::observed(Operand operand) const {
  return history_.gradient.defined() ? history_.gradient[operand][0] : at::Tensor();
}

ops::Fp8Matrix Fp8Product::cast(Operand operand, const at::Tensor& x, ops::Fp8Cast what) const {
  what.type = types_[operand];
  if (blockwise_) {
    what.block_rows = 1;
  } else {
    what.maxima = history_.value.defined() ? history_.value[operand] : ops::maxima(x);
  }
  return ops::cast_to_fp8(x, what);
}

// A weight is known before the step begins, so its own amax costs nothing and never saturates.
// A tensor worker's shard may have sides that the hardware does not take. Zeros fill them up, so
// that the layout never decides what runs in fp8.
void Fp8Product::cast_weight_if_changed() const {
  if (std::exchange(weight_revision_, *weight_.revision) == *weight_.revision) return;
  forward_matrix_ = backward_matrix_ = {};  // first, so that their memory serves the new ones
  const at::Tensor weight = weight_.dense();
  const ops::Fp8Matrix both =
      ops::cast_to_fp8(weight, {.type = forward_type,
                                .maxima = blockwise_ ? at::Tensor() : ops::maxima(weight),
                                .transposed = true,
                                .pads_rows = true,
                                .block_rows = blockwise_ ? fp8_block : 0});
  forward_matrix_ = transposed_ ? both.transposed : both.plain;
  backward_matrix_ = transposed_ ? both.plain : both.transposed;
}

// Kept, the casts of all layers would take the memory that resharding or NF4 saves.
void Fp8Product::drop_cast_if_resharded() const {
  if (!weight_.resharded && !weight_.quantized) return;
  forward_matrix_ = backward_matrix_ = {};
  weight_revision_ = -1;
}

}  // namespace actorpp::nn
