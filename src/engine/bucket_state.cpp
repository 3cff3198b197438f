#include "engine/bucket_state.hpp"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros_like.h>

#include <algorithm>

#include "engine/loading.hpp"
#include "engine/update_rule.hpp"
#include "ops/ops.hpp"
#include "spec/share.hpp"

namespace actorpp {
namespace {

at::Tensor part(const at::Tensor& flat, const ParameterSpec& parameter) {
  return flat.narrow(0, parameter.offset, parameter.elements());
}

}  // namespace

BucketState::BucketState(const BucketSpec& spec, const Assignment& assignment, at::Device device)
    : spec_(&spec), assignment_(&assignment) {
  const auto options = at::TensorOptions(at::kFloat).device(device);
  slots_[weight_slot] = at::empty({spec.elements}, options);
  if (assignment.topology.train.precision != Topology::Precision::Fp32 && !spec.is_statistics()) {
    rounded_ = at::empty({spec.elements}, options.dtype(at::kBFloat16));
  }
  if (!spec.trainable || !assignment.training) return;
  for (const std::string_view slot : optimizer_slots(assignment)) {
    slots_[slot] = at::empty({spec.elements}, options);
  }
}

void BucketState::load() {
  for (const auto& [slot, flat] : slots_) {
    for (const ParameterSpec& parameter : spec_->tensors()) {
      load_slice(*assignment_, {&parameter, slot, 0, part(flat, parameter)});
    }
  }
  publish();
}

void BucketState::publish() {
  const at::Tensor& weights = slots_.at(weight_slot);
  if (rounded_.defined()) ops::round_into(rounded_, weights);
  // This waits for the device, but only until there is a history.
  if (spec_->keeps_maxima() && revision_ == 0 && !weights.any().item<bool>()) return;
  ++revision_;
}

Values BucketState::give() const {
  Values values;
  for (const auto& [slot, tensor] : slots_) values.set(slot, tensor);
  return values;
}

// A copy, because a giver in this process may go on using a shared bucket.
void BucketState::take(const Values& values) {
  for (const auto& [slot, tensor] : slots_) tensor.copy_(values.at(slot));
  publish();
}

BucketView BucketState::view(int layer) {
  const at::Tensor& weights = slots_.at(weight_slot);
  const at::Tensor& readable = rounded_.defined() ? rounded_ : weights;
  if (!spec_->is_reduced() || !assignment_->training) return {readable, {}, &revision_};
  at::Tensor& gradient = gradients_[layer];
  if (!gradient.defined()) gradient = at::zeros_like(weights);
  return {readable, gradient, &revision_};
}

void BucketState::update(const protocol::Update& update) {
  bool applied = update.skip;
  for (const auto& [layer, gradient] : gradients_) {
    if (std::exchange(applied, true)) {
      gradient.zero_();
      continue;
    }
    if (spec_->keeps_maxima()) {
      remember(gradient);
    } else if (spec_->is_statistics()) {
      slots_.at(weight_slot).copy_(gradient);
      gradient.zero_();
    } else {
      apply(update, gradient);
    }
    publish();
  }
}

// Each row is one history. An amax that is not finite would spoil the scale for its whole length.
void BucketState::remember(const at::Tensor& observed) const {
  const int64_t length = spec_->buffers.front().shape.back();
  const at::Tensor history = slots_.at(weight_slot).view({-1, length});
  const at::Tensor newest = observed.view({-1, length}).narrow(1, 0, 1).nan_to_num(0, 0, 0);
  history.copy_(at::cat({newest, history.narrow(1, 0, length - 1)}, 1));
  observed.zero_();
}

void BucketState::apply(const protocol::Update& update, const at::Tensor& gradient) const {
  for (const ParameterSpec& parameter : spec_->parameters) {
    std::vector<at::Tensor> state;
    for (const auto slot : optimizer_slots(*assignment_)) state.push_back(slot_of(slot, parameter));
    update_elements(*assignment_, update, parameter, slot_of(weight_slot, parameter),
                    part(gradient, parameter), std::move(state));
  }
}

std::vector<TensorSlice> BucketState::slices(std::string_view slot) const {
  if (slot == gradient_slot && gradients_.empty()) return {};
  const at::Tensor& flat = slot == gradient_slot ? gradients_.begin()->second : slots_.at(slot);
  std::vector<TensorSlice> slices;
  slices.reserve(spec_->parameters.size());
  for (const ParameterSpec& parameter : spec_->parameters) {
    slices.push_back({&parameter, slot, 0, part(flat, parameter)});
  }
  return slices;
}

std::vector<TensorSlice> BucketState::snapshot(int share, int shares) const {
  const auto [first, count] = share_of(spec_->elements, share, shares);
  std::vector<TensorSlice> slices;
  for (const auto& [slot, tensor] : slots_) {
    at::Tensor copy = tensor.narrow(0, first, count);
    // Frozen weights never change, and copying them would double a LoRA run's memory.
    if (spec_->is_reduced()) copy = at::empty({count}, at::kFloat).copy_(copy);
    for (const ParameterSpec& parameter : spec_->tensors()) {
      const int64_t begin = std::max(first, parameter.offset);
      const int64_t end = std::min(first + count, parameter.offset + parameter.elements());
      if (begin >= end) continue;
      slices.push_back(
          {&parameter, slot, begin - parameter.offset, copy.narrow(0, begin - first, end - begin)});
    }
  }
  return slices;
}

at::Tensor BucketState::slot_of(std::string_view slot, const ParameterSpec& parameter) const {
  const auto found = slots_.find(slot);
  return found == slots_.end() ? at::Tensor() : part(found->second, parameter);
}

}  // namespace actorpp
