#pragma once

#include <memory>
#include <vector>

#include "protocol/layout.hpp"
#include "spec/model_spec.hpp"

namespace actorpp {

/// One gradient of a bucket: each layer that uses the bucket has its own on each replica.
struct Holder {
  int worker = 0;
  int layer = 0;
};

/// Where a layout puts a model's layers and buckets. The model must outlive it.
class Placement {
 public:
  Placement(const ModelSpec& model, Layout layout);

  const ModelSpec& model() const { return *model_; }
  const Layout& layout() const { return layout_; }

  int first_layer(int piece) const { return bounds_[piece]; }
  int end_layer(int piece) const { return bounds_[piece + 1]; }
  int stage_of_layer(int layer) const { return stage_of_layer_[layer]; }

  /// Ascending.
  const std::vector<int>& buckets_of(int stage) const { return buckets_of_stage_[stage]; }
  bool holds(int stage, int bucket) const;
  /// The one stage that saves, exports and hands over a bucket.
  int home_of(int bucket) const;

  /// Holders are numbered by use, then replica, so that no cut changes the order of a sum.
  int holders(int bucket) const;
  Holder holder(int bucket, int index) const;
  int holder_index(int bucket, Holder holder) const;

  std::shared_ptr<const Placement> moved(std::vector<int> blocks, std::vector<int> recompute) const;

 private:
  const ModelSpec* model_;
  Layout layout_;
  std::vector<int> bounds_;
  std::vector<int> stage_of_layer_;
  std::vector<std::vector<int>> buckets_of_stage_;
};

}  // namespace actorpp
