#pragma once

#include <map>
#include <vector>

#include "cost/worker_parts.hpp"
#include "plan/search/planner.hpp"
#include "plan/search/shape_fitter.hpp"

namespace actorpp {

/// The settings of [parallel] that are worth trying, but for the replicas. A key that `--set` gave
/// keeps its value. It refers to its arguments.
class Variants {
 public:
  Variants(const Topology& topology, const ModelSpec& model, const Cluster& cluster);

  /// One for each setting whose expert x tensor x context size divides `ranks`; for all, with 0.
  /// They last as long as this does.
  std::vector<const ShapeFitter*> dividing(int ranks);

 private:
  const std::vector<ShapeFitter>& fitters_of(size_t setting);

  const Topology& topology_;
  const ModelSpec& model_;
  const Cluster& cluster_;
  std::vector<Topology::Parallel> settings_;
  std::map<std::pair<int, int>, WorkerParts> parts_;    // by tensor and expert
  std::map<size_t, std::vector<ShapeFitter>> fitters_;  // by setting
};

}  // namespace actorpp
