#pragma once

#include "actorpp/topology.hpp"
#include "cost/costs.hpp"
#include "cost/hardware.hpp"
#include "mesh/layout.hpp"
#include "spec/model_spec.hpp"

// What workers send each other, and over which links. `part` is one of WorkerParts.
namespace actorpp {

/// A layout as far as its costs depend on it.
struct Extent {
  int stages = 1;
  int replicas = 1;
  int chunks = 1;
};

inline Extent extent_of(const Layout& layout) {
  return {layout.stages(), layout.replicas, layout.schedule.chunks};
}

/// Adds the traffic of the topology's axes to one worker's costs of computing.
Costs with_traffic(Costs costs, const Topology& topology, const ModelSpec& part,
                   const Hardware& hardware, const Extent& extent);

/// Estimated costs, with traffic.
Costs layout_costs(const Topology& topology, const ModelSpec& part, const Hardware& hardware,
                   const Extent& extent);

/// What one gradient contributor sends after its last W, when the bucket's layers are on `stages`.
Exchange final_reduction(const BucketSpec& bucket, int stages, const Layout& frame,
                         const Costs& costs);

/// What a worker sends of a bucket's updated weights, once a step: only where they stay whole.
Exchange refresh(const ModelSpec& part, const BucketSpec& bucket, const Layout& frame,
                 const Costs& costs);

/// One worker's share of orthogonalizing a bucket's updates, and of moving them there and back.
Exchange muon_exchange(const BucketSpec& bucket, const Layout& frame, const Costs& costs);

}  // namespace actorpp
