#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "nn/layer.hpp"
#include "nn/segments.hpp"

namespace actorpp::nn {

inline constexpr int no_slot = -1;

/// A value in one forward, and the slot where its gradient collects if it needs one. It may be a
/// part of the unsplit model's value: `rows` and `first_column` say which, for positions and masks.
struct Variable {
  at::Tensor value;
  Rows rows;  // valid until the forward ends
  int slot = no_slot;
  int64_t first_column = 0;  // elementwise functions hand it on; a product's result starts at 0

  bool requires_grad() const { return slot != no_slot; }
  /// Another value for the same part, with no slot yet.
  Variable with(at::Tensor other) const { return {std::move(other), rows, no_slot, first_column}; }
};

/// The backward of one layer for one microbatch: steps that run last to first, each freed as it
/// ends. A step holds tensors and slots, never a Variable, so that it pins only what it reads.
class Tape final : public Backward {
 public:
  using Step = std::function<void(Tape& tape, const at::Tensor& gradient)>;

  /// The slot of an input, which is also an output until that name is set again.
  int add_input(std::string_view name);
  /// With `no_slot`, there is no gradient under that name.
  void set_output(std::string_view name, int slot);
  int output_slot(std::string_view name) const;
  bool empty() const { return gradients_.empty(); }

  /// `step` gets the gradient of `result`, and is skipped if there is none. Recording on a result
  /// that already requires a gradient means that something was added to it in place.
  void record(Variable& result, Step step);
  /// Starts the backward from a loss's gradient.
  void seed(int slot, at::Tensor gradient) { gradients_[slot] = std::move(gradient); }

  /// What a slot has collected, for a kernel to add to; it may be undefined. Others may hold the
  /// tensor, so it is replaced and never written to.
  at::Tensor& collected(int slot) { return gradients_[slot]; }
  /// Does nothing for `no_slot`.
  void accumulate(int slot, const at::Tensor& gradient);

  /// Every write to a weight's gradient goes through here, so a split backward makes the same
  /// writes in the same order as a fused one.
  template <class Work>
  void defer(Work work) {
    if (deferred_ == nullptr) return work();
    deferred_->emplace_back(std::move(work));
  }
  /// In a fused backward, such work waits from the one call to the other, to run under a transfer.
  void hold_work();
  void release_work();

  /// For a step that has started an exchange, and leaves waiting for it to `rest`.
  void pause(std::function<void(Tape&)> rest) { rest_ = std::move(rest); }

  Values run(const Values& gradients, WeightWork* deferred) override;
  std::optional<Values> run_to_exchange(const Values& gradients, WeightWork* deferred) override;

 private:
  struct Entry {
    Step step;
    int slot = no_slot;
    bool made_slot = false;
  };
  struct NamedSlot {
    std::string name;
    int slot = no_slot;
  };

  int add_slot();

  std::vector<at::Tensor> gradients_;  // by slot
  std::vector<Entry> entries_;
  std::vector<NamedSlot> inputs_;
  std::vector<NamedSlot> outputs_;
  WeightWork* deferred_ = nullptr;
  WeightWork held_;
  std::function<void(Tape&)> rest_;
};

}  // namespace actorpp::nn
