#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "mesh/layout.hpp"
#include "spec/model_spec.hpp"

namespace actorpp {

/// Where a layout puts a model's layers and buckets. The model must outlive it.
class Placement {
 public:
  Placement(const ModelSpec& model, const Layout& layout);

  /// The whole, whose buckets are not those that messages number.
  const ModelSpec& model() const { return *model_; }
  const ModelSpec& part_of(int worker) const;
  const Layout& layout() const { return layout_; }

  int first_layer(int piece) const { return bounds_[piece]; }
  int end_layer(int piece) const { return bounds_[piece + 1]; }
  int stage_of_layer(int layer) const { return stage_of_layer_[layer]; }

  /// Ascending.
  const std::vector<int>& buckets_of(int stage) const { return buckets_of_stage_[stage]; }
  /// Whether the workers of an expert-parallel group hold different values of it.
  bool divides_experts(int bucket) const {
    return layout_.expert > 1 && buckets()[bucket].of_experts;
  }
  bool holds(int stage, int bucket) const;
  /// The one stage that saves, exports and hands over a bucket.
  int home_of(int bucket) const;

  /// The layers of `stage` that use `bucket`, ascending.
  std::vector<int> uses(int stage, int bucket) const;

  std::shared_ptr<const Placement> moved(std::vector<int> blocks, std::vector<int> recompute) const;

 private:
  /// Made when first needed, as a rank runs few of them.
  struct Part {
    std::once_flag once;
    ModelSpec spec;
  };

  const std::vector<BucketSpec>& buckets() const { return part_of(0).buckets; }
  Placement(const ModelSpec& model, std::shared_ptr<std::vector<Part>> parts, const Layout& layout);

  const ModelSpec* model_;
  std::shared_ptr<std::vector<Part>> parts_;  // by expert index, then tensor index
  Layout layout_;
  std::vector<int> bounds_;
  std::vector<int> stage_of_layer_;
  std::vector<std::vector<int>> buckets_of_stage_;
};

}  // namespace actorpp
