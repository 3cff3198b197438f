#pragma once

#include <string>
#include <tuple>
#include <vector>

#include "actorpp/topology.hpp"
#include "mesh/layout.hpp"

namespace actorpp {

/// Where a rank runs.
struct RankGpus {
  std::string node;
  int gpus = 0;  // that this rank sees
};

inline auto fields(RankGpus& rank) { return std::tie(rank.node, rank.gpus); }

/// Each worker's "cuda:N" on its own node, from a layout whose devices are numbered as on one
/// node. Without a device map, a node's workers share its GPUs if it has too few. Throws
/// InputError.
std::vector<std::string> place_on_gpus(const Topology& topology, const Layout& layout,
                                       const std::vector<RankGpus>& ranks);

}  // namespace actorpp
