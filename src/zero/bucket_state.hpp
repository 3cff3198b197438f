#pragma once

#include <functional>
#include <map>
#include <span>
#include <string_view>
#include <vector>

#include "nn/layer.hpp"
#include "optim/optimizer.hpp"
#include "store/tensor_source.hpp"
#include "zero/frozen_loading.hpp"
#include "zero/memory_tracker.hpp"
#include "zero/segment.hpp"

namespace actorpp {

/// What one worker keeps of one bucket: its weights, its optimizer state, and a gradient for each
/// use. Or a layer's statistics: their history, and what the step has observed.
class BucketState {
 public:
  /// The weights are undefined until `load` or `take`. Without an optimizer there are no gradients.
  /// `spec` and `optimizer` must outlive it, and it stays where it is while a view is in use.
  BucketState(const BucketSpec& spec, Topology::Precision precision,
              const GroupOptimizer* optimizer, Memory memory, ShardLayout layout = {},
              bool previews = false);

  /// Has `fill` write each slice of its own shards.
  void load(const FillSlice& fill);
  /// Weights and optimizer state, for its pipeline group's worker in another stage to `take`.
  Values give() const;
  void take(const Values& values);
  /// The weights and optimizer state of the same shards, which `other` offloads differently.
  void copy_from(const BucketState& other);

  const BucketSpec& spec() const { return *spec_; }
  const ShardLayout& layout() const { return layout_; }
  std::span<const Segment> segments(int unit) const;
  const at::Tensor& whole() const { return whole_; }
  at::ScalarType readable_type() const { return readable_type_; }
  at::Device device() const { return memory_.device; }
  bool has_gradient() const { return spec_->is_reduced() && optimizer_ != nullptr; }

  /// Without the weights or the gradient where those are whole only while the layer runs.
  BucketView view(int layer);
  void forget(int layer) { gradients_.erase(layer); }
  const at::Tensor& gradient(int layer) const { return gradients_.at(layer); }
  /// This worker's shard of a unit of that use's gradient. Without ZeRO it is the whole.
  at::Tensor gradient_shard(int layer, int unit) const;

  /// Muon's step, before `update`: it turns the gradient into the momentum, and then replaces that.
  bool is_orthogonalized() const { return has_gradient() && optimizer_->orthogonalizes(*spec_); }
  void apply_muon_momentum(double gradient_scale, double momentum) const;
  at::Tensor own_gradient(Range elements) const;

  /// The first use's gradient holds the total of the own shards by now. All are left zeroed.
  void update(const protocol::Update& update);

  // An update that may have to be undone, if the bucket was made with `previews`. It is `back_up`,
  // Muon's step, `preview`, and then either `commit` or `roll_back`.

  /// Copies what Muon's step, or an update of statistics, changes in place.
  void back_up();
  /// Gives layers the weights that `update` would. The master weights, the optimizer's state and
  /// the gradient stay. No element of a gradient that is not clipped is beyond `clip_norm`.
  void preview(const protocol::Update& update, double clip_norm);
  void commit(const protocol::Update& update);
  void roll_back();

  /// Views of the own shards of the parameters' weights, or of their gradients if they have any.
  /// Of a quantized bucket each parameter has all own words, with their offsets in the buffer.
  std::vector<TensorSlice> slices(std::string_view slot) const;
  /// That share of the own shards of all slots: as views, or else copied to the host.
  std::vector<TensorSlice> state(SavedShare share, bool copied) const;

 private:
  /// Whether layers read a copy of the master weights: in 16 bits, or to hold a preview.
  bool rounds() const {
    return (readable_type_ != at::kFloat || previews_) && spec_->has_master_weights();
  }
  void allocate(Segment& segment) const;
  int64_t own_elements_before(int64_t element) const;
  at::Tensor part_of_gradient(const at::Tensor& gradient, Range elements) const;
  bool is_master_offloaded(const Segment& segment) const {
    return rounds() ? segment.state_offloaded : segment.weights_offloaded;
  }

  void apply(const protocol::Update& update, const Segment& segment, const at::Tensor& gradient,
             bool writes_readable = true) const;
  void update(const protocol::Update& update, bool writes_readable);
  void remember(const at::Tensor& observed) const;
  /// Has `write` fill the segment's readable copy, if it has one, where its master weights are.
  void round(const Segment& segment, const auto& write) const;
  void round_and_publish();
  /// After every change to the weights.
  void publish();

  const BucketSpec* spec_;
  const GroupOptimizer* optimizer_;
  Memory memory_;
  ShardLayout layout_;
  at::ScalarType readable_type_;
  bool previews_;
  std::vector<std::pair<at::Tensor, at::Tensor>> backups_;  // each tensor, and its copy
  std::vector<std::string_view> state_slots_;
  std::vector<Segment> segments_;
  at::Tensor whole_;  // what layers read, unless it is resharded; the segments have views of it
  std::map<int, at::Tensor> gradients_;  // by layer: whole, or else the own shards end to end
  int64_t revision_ = 0;
};

using Buckets = std::map<int, BucketState>;

}  // namespace actorpp
