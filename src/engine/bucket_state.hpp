#pragma once

#include <map>
#include <string_view>
#include <vector>

#include "engine/assignment.hpp"
#include "protocol/messages.hpp"

namespace actorpp {

/// One bucket on one device: its weights, its optimizer state, and a gradient for each use. Or a
/// layer's statistics: their history, and what the step has observed.
class BucketState {
 public:
  /// The weights are undefined until `load` or `take`. Both arguments must outlive it, and it stays
  /// where it is while a view is in use.
  BucketState(const BucketSpec& spec, const Assignment& assignment, at::Device device);

  void load();
  /// Weights and optimizer state, for another worker to `take`.
  Values give() const;
  void take(const Values& values);

  BucketView view(int layer);
  void forget(int layer) { gradients_.erase(layer); }

  /// Every use's gradient holds the total by now. They are all left zeroed.
  void update(const protocol::Update& update);

  /// Views of the parameters' weights, or of their gradients if they have any.
  std::vector<TensorSlice> slices(std::string_view slot) const;
  /// Part `share` of `shares` of the weights and the optimizer state, copied to the host.
  std::vector<TensorSlice> snapshot(int share, int shares) const;

 private:
  at::Tensor slot_of(std::string_view slot, const ParameterSpec& parameter) const;
  void apply(const protocol::Update& update, const at::Tensor& gradient) const;
  void remember(const at::Tensor& observed) const;
  /// After every change to the weights.
  void publish();

  const BucketSpec* spec_;
  const Assignment* assignment_;
  std::map<std::string_view, at::Tensor> slots_;
  std::map<int, at::Tensor> gradients_;  // by layer
  at::Tensor rounded_;  // what layers read in place of the weights, unless the run is in fp32
  int64_t revision_ = 0;
};

}  // namespace actorpp
