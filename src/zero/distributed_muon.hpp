#pragma once

#include "program/placement.hpp"
#include "zero/bucket_state.hpp"
#include "zero/worker_groups.hpp"

namespace actorpp {

/// Replaces the gradients of Muon's buckets by their orthogonalized momentum. Each matrix is made
/// whole on one of the data-parallel and tensor workers that have it, so all share the work, and
/// none holds more than one whole matrix. All of a stage's workers call it.
struct DistributedMuon {
  const Placement& placement;
  int worker;
  const DataParallelGroups& data_parallel;
  ProcessGroup* tensor_group;
  double momentum;

  void operator()(Buckets& buckets, const protocol::Update& update) const;
};

}  // namespace actorpp
