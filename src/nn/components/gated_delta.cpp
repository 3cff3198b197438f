#include <ATen/ops/cat.h>
#include <ATen/ops/sigmoid_backward.h>
#include <ATen/ops/softplus.h>

#include <array>
#include <numeric>

#include "nn/components/attention_core.hpp"
#include "nn/components/norm.hpp"
#include "nn/functions.hpp"
#include "nn/model_layer.hpp"
#include "nn/parallel/exchange.hpp"
#include "nn/parallel/split_linear.hpp"
#include "ops/linear_attention.hpp"

namespace actorpp::nn {
namespace {

void append_run(std::vector<int64_t>& indices, int64_t first, int64_t count) {
  indices.resize(indices.size() + count);
  std::iota(indices.end() - count, indices.end(), first);
}

/// Its channels are the queries, the keys and the values. Its rates are each value head's beta, and
/// then each one's decay, before their nonlinearities.
class GatedDelta final : public Branch {
 public:
  GatedDelta(const LayerWeights& weights, const GatedDeltaSpec& spec)
      : spec_(spec),
        group_(spec.value_heads / spec.key_heads),
        key_heads_(
            split_range(spec.key_heads, weights.spec().tensor_index, weights.spec().tensor_size)),
        input_(weights, spec.input),
        rates_(weights, spec.rates),
        taps_(viewed(weights.at(spec.module + ".conv1d.weight"), {-1, spec.kernel_size})),
        log_rate_(viewed(weights.at(spec.module + ".A_log"), {-1, 1})),
        step_bias_(viewed(weights.at(spec.module + ".dt_bias"), {-1, 1})),
        norm_(weights, spec.norm),
        output_(weights, spec.output) {}

  Variable forward(Pass& pass, const TensorRows& rows, const Variable& x,
                   const Variable& residual) const override {
    const int64_t values = key_heads_.count * group_ * spec_.value_width;
    const Variable all = enter_tensor_parallel(pass, rows, x);
    const std::vector<Variable> parts =
        split_columns(pass, input_(pass, all), {taps_.value.size(0), values});
    const Variable rates = rates_(pass, all);
    const Variable mixed = pass.context_group() != nullptr
                               ? mix_over_context(pass, parts[0], rates)
                               : mix(pass, parts[0], rates, {0, key_heads_.count});
    const Variable normalized =
        reshape(pass, norm_(pass, reshape(pass, mixed, spec_.value_width)), values);
    Variable gated = activate(pass, join(pass, {parts[1], normalized}, 1), ops::Activation::Silu,
                              /*gated=*/true);
    gated.first_column = key_heads_.first * group_ * spec_.value_width;
    return row_parallel(pass, rows, output_, gated, residual);
  }

 private:
  /// Of some of this worker's key heads.
  std::vector<int64_t> channels_of(Range heads) const {
    const int64_t keys = key_heads_.count * spec_.key_width;
    const int64_t values = group_ * spec_.value_width;
    std::vector<int64_t> channels;
    for (const int64_t start : {int64_t{0}, keys}) {
      append_run(channels, start + heads.first * spec_.key_width, heads.count * spec_.key_width);
    }
    append_run(channels, 2 * keys + heads.first * values, heads.count * values);
    return channels;
  }

  /// Trades its rows of all heads for all rows of some heads, mixes, and trades back.
  Variable mix_over_context(Pass& pass, const Variable& channels, const Variable& rates) const {
    ProcessGroup& group = *pass.context_group();
    const std::span<const int64_t> lengths = pass.integers(value_names::lengths);
    Division rows{0};
    Division inputs{1};
    Division outputs{1};
    std::vector<int64_t> order;
    for (int member = 0; member < group.size(); ++member) {
      const Range heads = split_range(key_heads_.count, member, group.size());
      const auto before = std::ssize(order);
      std::ranges::copy(channels_of(heads), std::back_inserter(order));
      for (const int64_t start : {int64_t{0}, key_heads_.count}) {
        append_run(order, channels.value.size(1) + (start + heads.first) * group_,
                   heads.count * group_);
      }
      rows.counts.push_back(
          split_range(std::reduce(lengths.begin(), lengths.end()), member, group.size()).count);
      inputs.counts.push_back(std::ssize(order) - before);
      outputs.counts.push_back(heads.count * group_ * spec_.value_width);
    }
    const Range own = split_range(key_heads_.count, group.rank(), group.size());
    // The rates' W keeps their gradient, which as a view would keep the channels' too.
    const Variable apart = record_function(
        pass, rates, rates.value, [](const at::Tensor& gradient) { return gradient.contiguous(); });
    const Variable sorted = reorder(pass, join(pass, {channels, apart}, 1), 1, order);
    const int64_t own_rates = 2 * own.count * group_;
    const std::vector<Variable> parts =
        split_columns(pass, exchange(pass, group, sorted, inputs, rows),
                      {inputs.counts[group.rank()] - own_rates, own_rates});
    return exchange(pass, group, mix(pass, parts[0], parts[1], own), rows, outputs);
  }

  /// Whole samples of those `heads`.
  Variable mix(Pass& pass, const Variable& channels, const Variable& rates, Range heads) const {
    const std::span<const int64_t> given = pass.integers(value_names::lengths);
    const std::vector<int64_t> lengths(given.begin(), given.end());
    std::vector<int64_t> value_heads;
    append_run(value_heads, heads.first * group_, heads.count * group_);
    const Variable convolved =
        convolve(pass, channels, look_up(pass, taps_, channels_of(heads)), lengths);
    const Variable log_rate = look_up(pass, log_rate_, value_heads);
    const Variable step_bias = look_up(pass, step_bias_, value_heads);

    const int64_t count = std::ssize(value_heads);
    const at::Tensor wide = rates.value.to(at::promoteTypes(rates.value.scalar_type(), at::kFloat));
    const at::Tensor steps = wide.slice(1, count).add(step_bias.value.t());
    const at::Tensor rate = log_rate.value.t().type_as(wide).exp().neg_();
    ops::DeltaOperands x = operands(convolved.value, heads.count);
    x.log_decay = at::softplus(steps).mul_(rate);
    x.beta = wide.narrow(1, 0, count).sigmoid();
    Variable result = channels.with(ops::gated_delta_rule(x, lengths, state(pass, x)));
    if (!convolved.requires_grad() && !rates.requires_grad()) return result;
    pass.tape().record(
        result, [this, x, steps, rate, lengths, heads, sizes = convolved.value.sizes().vec(),
                 slots = std::array{convolved.slot, rates.slot, log_rate.slot, step_bias.slot}](
                    Tape& tape, const at::Tensor& gradient) {
          const at::Tensor of_convolved = gradient.new_empty(sizes);
          ops::DeltaOperands of = operands(of_convolved, heads.count);
          of.log_decay = steps.new_empty(steps.sizes());
          of.beta = steps.new_empty(steps.sizes());
          ops::gated_delta_rule_backward(gradient, x, lengths, of);
          const at::Tensor of_steps = steps.sigmoid().mul_(rate).mul_(of.log_decay);
          tape.accumulate(slots[0], of_convolved);
          tape.accumulate(
              slots[1],
              at::cat({at::sigmoid_backward(of.beta, x.beta), of_steps}, 1).type_as(gradient));
          tape.accumulate(slots[2], of.log_decay.mul(x.log_decay).sum(0).unsqueeze(1));
          tape.accumulate(slots[3], of_steps.sum(0).unsqueeze(1));
        });
    return result;
  }

  ops::DeltaOperands operands(const at::Tensor& channels, int64_t key_heads) const {
    const int64_t keys = key_heads * spec_.key_width;
    const auto parts = channels.split_with_sizes({keys, keys, channels.size(1) - 2 * keys}, 1);
    return {parts[0].unflatten(1, {key_heads, spec_.key_width}),
            parts[1].unflatten(1, {key_heads, spec_.key_width}),
            parts[2].unflatten(1, {key_heads * group_, spec_.value_width})};
  }

  // A decode cache holds the last rows that the convolution reads, and the state. Neither grows.
  static at::Tensor& kept(Pass& pass, size_t entry) {
    pass.cache()->tensors.resize(2);
    return pass.cache()->tensors[entry];
  }

  at::Tensor state(Pass& pass, const ops::DeltaOperands& x) const {
    if (pass.cache() == nullptr) return {};
    at::Tensor& state = kept(pass, 1);
    if (!state.defined())
      state = x.beta.new_zeros({x.beta.size(1), spec_.key_width, spec_.value_width});
    return state;
  }

  Variable convolve(Pass& pass, const Variable& x, const Variable& taps,
                    const std::vector<int64_t>& lengths) const {
    if (pass.cache() != nullptr) {
      const at::Tensor seen =
          append_to_cache(kept(pass, 0), pass.cache()->position, x.value, spec_.kernel_size);
      const at::Tensor all = ops::causal_convolution(seen, taps.value, std::array{seen.size(0)});
      return x.with(all.slice(0, seen.size(0) - x.value.size(0)));
    }
    Variable result = x.with(ops::causal_convolution(x.value, taps.value, lengths));
    if (!x.requires_grad() && !taps.requires_grad()) return result;
    pass.tape().record(result, [input = x.value, weight = taps.value, lengths, slot = x.slot,
                                taps_slot = taps.slot](Tape& tape, const at::Tensor& gradient) {
      const ops::ConvolutionGradients of =
          ops::causal_convolution_backward(gradient, input, weight, lengths);
      tape.accumulate(slot, of.input);
      tape.accumulate(taps_slot, of.weight);
    });
    return result;
  }

  GatedDeltaSpec spec_;
  int64_t group_;    // value heads for each key head
  Range key_heads_;  // this worker's
  Linear input_;
  Linear rates_;
  Weight taps_;
  Weight log_rate_;
  Weight step_bias_;
  Norm norm_;
  Linear output_;
};

}  // namespace

std::unique_ptr<Branch> instantiate(const LayerWeights& weights, const GatedDeltaSpec& spec) {
  return std::make_unique<GatedDelta>(weights, spec);
}

}  // namespace actorpp::nn
