#include "nn/tape.hpp"

#include <ATen/core/LegacyTypeDispatch.h>

#include <algorithm>

namespace actorpp::nn {

int Tape::add_slot() {
  gradients_.emplace_back();
  return static_cast<int>(gradients_.size()) - 1;
}

int Tape::add_input(std::string_view name) {
  const int slot = add_slot();
  inputs_.push_back({std::string(name), slot});
  set_output(name, slot);
  return slot;
}

void Tape::set_output(std::string_view name, int slot) {
  std::erase_if(outputs_, [&](const NamedSlot& output) { return output.name == name; });
  if (slot != no_slot) outputs_.push_back({std::string(name), slot});
}

int Tape::output_slot(std::string_view name) const {
  const auto found = std::ranges::find(outputs_, name, &NamedSlot::name);
  return found == outputs_.end() ? no_slot : found->slot;
}

void Tape::record(Variable& result, Step step) {
  const bool makes_slot = !result.requires_grad();
  if (makes_slot) result.slot = add_slot();
  entries_.push_back({std::move(step), result.slot, makes_slot});
}

void Tape::accumulate(int slot, const at::Tensor& gradient) {
  if (slot == no_slot) return;
  at::Tensor& total = gradients_[slot];
  total = total.defined() ? total.add(gradient) : gradient;
}

void Tape::hold_work() {
  if (deferred_ == nullptr) deferred_ = &held_;
}

void Tape::release_work() {
  if (deferred_ != &held_) return;
  deferred_ = nullptr;
  for (const auto& work : std::exchange(held_, {})) work();
}

Values Tape::run(const Values& gradients, WeightWork* deferred) {
  std::optional<Values> result;
  while (!result) result = run_to_exchange(gradients, deferred);
  return std::move(*result);
}

std::optional<Values> Tape::run_to_exchange(const Values& gradients, WeightWork* deferred) {
  const at::AutoDispatchBelowADInplaceOrView without_autograd;
  if (rest_) {
    std::exchange(rest_, nullptr)(*this);
  } else {
    deferred_ = deferred;
    for (const NamedSlot& output : outputs_) {
      if (const Value* arrived = gradients.find(output.name)) {
        accumulate(output.slot, arrived->tensor);
      }
    }
  }
  for (; !entries_.empty() && !rest_; entries_.pop_back()) {
    const Entry& entry = entries_.back();
    at::Tensor& gradient = gradients_[entry.slot];
    if (gradient.defined()) entry.step(*this, gradient);
    if (entry.made_slot) gradient.reset();
  }
  if (rest_) return std::nullopt;
  Values result;
  for (const NamedSlot& input : inputs_) {
    at::Tensor& gradient = gradients_[input.slot];
    if (gradient.defined()) result.set(input.name, std::move(gradient));
  }
  return result;
}

}  // namespace actorpp::nn
