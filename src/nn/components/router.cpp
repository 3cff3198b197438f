#include "nn/components/router.hpp"

#include <ATen/ops/arange.h>
#include <ATen/ops/sigmoid_backward.h>

#include <cmath>

#include "nn/components/balance_loss.hpp"
#include "nn/functions.hpp"

namespace actorpp::nn {
namespace {

Variable softmax_of(Pass& pass, const Variable& x) {
  const at::Tensor y = x.value.softmax(1);
  return record_function(pass, x, y, [y](const at::Tensor& gradient) -> at::Tensor {
    return gradient.sub(gradient.mul(y).sum(1, /*keepdim=*/true)).mul_(y);
  });
}

Variable sigmoid_of(Pass& pass, const Variable& x) {
  const at::Tensor y = x.value.sigmoid();
  return record_function(
      pass, x, y, [y](const at::Tensor& gradient) { return at::sigmoid_backward(gradient, y); });
}

/// Each row over its sum.
Variable shares_of(Pass& pass, const Variable& x) {
  constexpr double least_sum = 1e-20;  // transformers'
  const at::Tensor sum = x.value.sum(1, /*keepdim=*/true).add_(least_sum);
  const at::Tensor y = x.value.div(sum);
  return record_function(pass, x, y, [y, sum](const at::Tensor& gradient) -> at::Tensor {
    return gradient.sub(gradient.mul(y).sum(1, /*keepdim=*/true)).div_(sum);
  });
}

Variable chosen_of(Pass& pass, const Variable& x, const at::Tensor& choices) {
  return record_function(
      pass, x, x.value.gather(1, choices),
      [choices, sizes = x.value.sizes().vec()](const at::Tensor& gradient) -> at::Tensor {
        return gradient.new_zeros(sizes).scatter_(1, choices, gradient);
      });
}

}  // namespace

Router::Router(const LayerWeights& weights, const RouterSpec& spec)
    : spec_(spec),
      layer_(weights.layer()),
      balance_(weights.spec().balance),
      weight_(weights.at(spec.module + ".weight")),
      bias_(weights.find(spec.module + ".bias")),
      choice_bias_(weights.find(spec.choice_bias())) {}

Variable Router::logits_of(Pass& pass, const Variable& x) const {
  Variable logits = x.with(x.value.new_zeros({x.value.size(0), spec_.experts},
                                             at::promoteTypes(x.value.scalar_type(), at::kFloat)));
  if (bias_.value.defined()) logits.value.add_(bias_.value);
  ops::matmul_into(logits.value, x.value, weight_.value.t(), logits.value);
  if (!x.requires_grad() && !pass.learns(weight_)) return logits;
  pass.tape().record(logits, [this, input = pass.learns(weight_) ? x.value : at::Tensor(),
                              slot = x.slot](Tape& tape, const at::Tensor& exact) {
    const at::Tensor gradient = exact.type_as(weight_.value);
    if (slot != no_slot) {
      tape.collected(slot) = ops::matmul(gradient, weight_.value, tape.collected(slot));
    }
    if (!input.defined() && !bias_.gradient.defined()) return;
    tape.defer([this, gradient, input] {
      if (input.defined())
        ops::matmul_into(weight_.gradient, gradient.t(), input, weight_.gradient);
      if (bias_.gradient.defined()) ops::add_rows(bias_.gradient, gradient);
    });
  });
  return logits;
}

at::Tensor Router::choose(const at::Tensor& logits) const {
  if (!spec_.sigmoid) return std::get<1>(logits.topk(spec_.top_k, 1));
  const at::Tensor scores = logits.sigmoid().add_(choice_bias_.value);
  if (spec_.top_groups < spec_.groups) {
    const at::Tensor grouped = scores.unflatten(1, {spec_.groups, -1});
    const at::Tensor merits = std::get<0>(grouped.topk(2, 2)).sum(2);
    const at::Tensor best = std::get<1>(merits.topk(spec_.top_groups, 1));
    grouped.add_(merits.new_full(merits.sizes(), -INFINITY).scatter_(1, best, 0).unsqueeze(2));
  }
  return std::get<1>(scores.topk(spec_.top_k, 1));
}

// Each tensor worker routes all of its group's tokens, so only the first counts them.
void Router::count(Pass& pass, const at::Tensor& counts) const {
  const Context& context = pass.context();
  if (pass.mode() != Mode::Train || context.recomputing) return;
  if (context.tensor_group != nullptr && context.tensor_group->rank() > 0) return;
  if (context.expert_counter != nullptr) context.expert_counter->add(layer_, counts);
  if (balance_ == Topology::Moe::Balance::Bias) choice_bias_.gradient.add_(counts);
}

Routing Router::operator()(Pass& pass, const Variable& x) const {
  const Variable logits = logits_of(pass, x);
  const at::Tensor choices = choose(logits.value);
  // Weights that are normalized depend on the chosen logits alone.
  Variable weights;
  if (spec_.sigmoid) {
    weights = sigmoid_of(pass, chosen_of(pass, logits, choices));
    if (spec_.normalizes) weights = shares_of(pass, weights);
  } else {
    weights = spec_.normalizes ? softmax_of(pass, chosen_of(pass, logits, choices))
                               : chosen_of(pass, softmax_of(pass, logits), choices);
  }
  if (balance_ == Topology::Moe::Balance::Sample && pass.mode() == Mode::Train) {
    BalanceLoss::add_layer(
        pass, x.rows,
        spec_.sigmoid ? shares_of(pass, sigmoid_of(pass, logits)) : softmax_of(pass, logits),
        choices);
  }

  const at::Tensor flat = choices.flatten();
  const at::Tensor order = flat.argsort(/*stable=*/true, 0, /*descending=*/false);
  const at::Tensor slots =
      order.new_empty(order.sizes()).scatter_(0, order, at::arange(order.numel(), order.options()));
  const at::Tensor counts = flat.new_zeros({spec_.experts}).scatter_(0, flat, 1, "add");
  count(pass, counts);
  return {scale(pass, weights, spec_.scale), slots.view(choices.sizes()),
          order.floor_divide(spec_.top_k), counts};
}

}  // namespace actorpp::nn
