#pragma once

#include <cstdint>
#include <string>

#include "actorpp/topology.hpp"
#include "spec/model_spec.hpp"

// The layout of a run on the CPU whose topology gives none.
namespace actorpp {

/// A rank's fair part of its node.
struct NodeShare {
  double cores = 1;
  int64_t memory_bytes = 0;
};

/// Whether the dotted key is one of [pipeline] or [parallel], other than the device.
bool is_layout_key(const std::string& key);

/// Whether the topology gives any such key.
bool states_layout(const Topology& topology);

/// For a topology that states no layout: the same with the planner's, for ranks that each have
/// `share`. It comes back unchanged if none fits, or if a rank has less than a core. No clock
/// decides, so the same arguments always give the same layout.
Topology with_default_layout(const Topology& topology, const ModelSpec& model, int ranks,
                             const NodeShare& share);

/// `train.threads`, or else each worker's part of its rank's cores.
int worker_threads(const Topology& topology, int workers_per_rank, double cores);

}  // namespace actorpp
