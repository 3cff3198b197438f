#pragma once

#include <optional>
#include <string>
#include <vector>

#include "actorpp/topology.hpp"
#include "plan/costs.hpp"
#include "plan/memory.hpp"
#include "plan/planner.hpp"
#include "spec/model_spec.hpp"

namespace actorpp {

/// All of a layout but its split and its recomputing.
struct Shape {
  int stages = 1;
  int replicas = 1;
  int chunks = 1;
  std::string schedule = "1f1b";
  int virtual_stages = 1;
};

/// Finds the split and the recomputing for a shape. It refers to its arguments.
class ShapeFitter {
 public:
  ShapeFitter(const Topology& topology, const ModelSpec& model, const Cluster& cluster);

  /// No layout of this shape is faster. Empty if even its weights and optimizer state do not fit.
  std::optional<double> least_seconds(const Shape& shape) const;

  /// Empty if nothing fits. The schedule is one of the fixed ones.
  std::optional<Layout> fit(const Shape& shape) const;
  /// With blocks moved while that helps, each split recomputing no more than it must.
  Layout refined(Layout layout) const;
  double seconds(const Layout& layout) const;

  /// The plan that states `layout`'s split under `schedule`; empty if that does not fit.
  std::optional<Plan> plan(const Layout& layout, const std::string& schedule) const;

 private:
  Costs costs(int replicas, int chunks) const;
  double fitted_seconds(Layout& layout, std::vector<int> blocks, const Costs& costs) const;

  const Topology& topology_;
  const ModelSpec& model_;
  const Cluster& cluster_;
  MemoryModel memory_;
  double worker_bytes_;
};

}  // namespace actorpp
