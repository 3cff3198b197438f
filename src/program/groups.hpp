#pragma once

#include <compare>
#include <cstdint>

#include "mesh/layout.hpp"
#include "program/shard_layout.hpp"

namespace actorpp {

/// What carries tensors between workers.
enum class Backend : uint8_t {
  Messages,  // the actors' own, in a fixed order of sums
  Mpi,       // those, and MPI's collectives
  Nccl,
};

enum class GroupKind : uint8_t {
  Tensor,
  Context,
  DataParallel,  // under hybrid sharding, those of one ZeRO group
  Pipeline,
  Replicate,  // the workers that have the same shard, one in each ZeRO group
  Expert,
  ExpertDataParallel,  // as DataParallel, for experts that the expert-parallel groups divide
  Contributors,        // all that are left to sum a bucket's gradient, a worker once for each use
};

inline bool is_data_parallel(GroupKind kind) {
  return kind == GroupKind::DataParallel || kind == GroupKind::ExpertDataParallel;
}
/// The group that ZeRO shards `bucket` over.
inline GroupKind data_parallel_kind(const Placement& placement, int bucket) {
  return placement.divides_experts(bucket) ? GroupKind::ExpertDataParallel
                                           : GroupKind::DataParallel;
}

/// The same for all members of a process group.
struct GroupId {
  GroupKind kind = GroupKind::DataParallel;
  int bucket = -1;  // if the group has only that bucket's workers
  auto operator<=>(const GroupId&) const = default;
};

struct GroupSpec {
  GroupId id;
  ComputedList<int> workers;  // by rank in the group
  int rank = 0;

  int size() const { return static_cast<int>(workers.size()); }
};

/// `worker`'s whole group along the mesh's axes.
GroupSpec mesh_group(const Layout& layout, int worker, GroupKind kind);

/// Those of that group that have a gradient for the values that `layer` uses of `bucket`.
GroupSpec gradient_group(const Placement& placement, const Sharding& sharding, GroupKind kind,
                         int bucket, int layer);

}  // namespace actorpp
