#pragma once

#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "actorpp/topology.hpp"
#include "cost/costs.hpp"
#include "cost/memory.hpp"
#include "cost/traffic.hpp"
#include "plan/search/planner.hpp"
#include "plan/search/sketch.hpp"
#include "spec/model_spec.hpp"

namespace actorpp {

/// A layout without its split and its recomputing. The fitter supplies the other axes.
struct Shape : Extent {
  std::string_view schedule = "1f1b";  // one of the fixed ones
  int virtual_stages = 1;
};

/// Finds the split and the recomputing for shapes, under the topology's tensor, context, zero and
/// offload. It refers to the model and the cluster.
class ShapeFitter {
 public:
  ShapeFitter(Topology topology, const ModelSpec& model, const WorkerParts& parts,
              const Cluster& cluster);

  ShapeFitter without_barrier() const;

  const Topology& topology() const { return topology_; }
  const MemoryModel& memory() const { return memory_; }

  /// Empty if no schedule and no split could fit.
  std::optional<Sketch> sketch(const Extent& extent) const;
  /// No layout of this shape is faster. Empty if even its weights and optimizer state do not fit.
  std::optional<double> least_seconds(const Shape& shape) const;

  /// Empty if nothing fits.
  std::optional<Layout> fit(const Shape& shape) const;
  /// With blocks moved while that helps, each split recomputing no more than it must.
  Layout refined(Layout layout) const;
  double seconds(const Layout& layout) const;

  /// The plan that states `layout`'s split under `schedule`; empty if that does not fit.
  std::optional<Plan> plan(const Layout& layout, const std::string& schedule) const;

 private:
  const ModelSpec& part() const { return memory_.parts().busiest(); }
  Layout frame(const Extent& extent) const;
  double worker_bytes(const Extent& extent) const;
  Costs costs_of(const Topology& topology, const Extent& extent) const;
  Costs costs(const Extent& extent) const { return costs_of(topology_, extent); }
  double fitted_seconds(Layout& layout, std::vector<int> blocks, const Costs& costs) const;

  Topology topology_;
  const ModelSpec& model_;
  const Cluster& cluster_;
  MemoryModel memory_;
  std::optional<bool> pinned_recompute_;
  double host_bytes_ = std::numeric_limits<double>::infinity();  // a worker's share, for offload
};

}  // namespace actorpp
