#include "program/groups.hpp"

#include <algorithm>
#include <array>

namespace actorpp {

GroupSpec mesh_group(const Layout& layout, int worker, GroupKind kind) {
  constexpr std::array<Axes, 7> by_kind = {Axis::Tensor,     Axis::Context,   shard_axes,
                                           Axis::Pipeline,   Axis::Replicate, Axis::Expert,
                                           expert_shard_axes};
  const Axes axes = by_kind.at(static_cast<size_t>(kind));
  return {{kind}, layout.mesh().group(worker, axes), layout.index(worker, axes)};
}

GroupSpec gradient_group(const Placement& placement, const Sharding& sharding, GroupKind kind,
                         int bucket, int layer) {
  const Layout& layout = placement.layout();
  const int worker = sharding.worker();
  if (is_data_parallel(kind) || kind == GroupKind::Replicate)
    return mesh_group(layout, worker, kind);

  GroupSpec group{{kind, bucket}};
  if (kind == GroupKind::Contributors) {
    group.workers = sharding.contributor_workers(placement, bucket);
    group.rank = sharding.contributor_index(placement, bucket, layer);
    return group;
  }
  const Range sharers = placement.part_of(worker).buckets[bucket].sharers;
  std::vector<int> members;
  for (const int member : mesh_group(layout, worker, kind).workers) {
    const int64_t sharer = layout.index(member, Axis::Tensor) - sharers.first;
    if (sharer < 0 || sharer >= sharers.count) continue;
    if (!placement.holds(layout.stage_of(member), bucket)) continue;
    if (member == worker) group.rank = static_cast<int>(members.size());
    members.push_back(member);
  }
  group.workers = std::move(members);
  return group;
}

}  // namespace actorpp
