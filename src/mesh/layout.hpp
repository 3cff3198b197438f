#pragma once

#include <string>
#include <vector>

#include "actorpp/schedule.hpp"
#include "actorpp/topology.hpp"
#include "base/computed_list.hpp"
#include "mesh/mesh.hpp"

namespace actorpp {

/// Who does what, with every `auto` resolved. A worker is a position in the mesh, and a rank is a
/// process with a consecutive run of workers. A microbatch stays in its pipeline group.
struct Layout {
  int ranks = 1;
  int replicas = 1;
  int context = 1;  // parallel.sequence
  int tensor = 1;
  Topology::SequenceMode sequence_mode = Topology::SequenceMode::None;
  int zero = 0;
  std::optional<int> zero_group;  // empty: all replicas
  double zero_parameters = 1;
  int prefetch = 1;
  int expert = 1;  // it divides the replicas of a ZeRO group
  Schedule schedule;
  std::vector<int> blocks;     // by piece
  std::vector<int> recompute;  // by piece: how many of its first blocks are recomputed
  // By worker: "cpu" or "cuda:N". In a run, only the first rank has the ordinals of other ranks.
  ComputedList<std::string> devices;
  bool barrier = true;

  int stages() const { return schedule.stages(); }
  Mesh mesh() const {
    return {{stages(), zero_groups(), replicas / zero_groups() / expert, expert, context, tensor}};
  }
  int data_parallel() const { return replicas * context; }
  int zero_groups() const { return zero_group ? replicas / *zero_group : 1; }
  /// The workers of one ZeRO group, or without ZeRO all data-parallel ones.
  int shards() const { return data_parallel() / zero_groups(); }
  int expert_shards() const { return shards() / expert; }
  int pipeline_groups() const { return data_parallel() * tensor; }
  int workers() const { return stages() * pipeline_groups(); }

  int index(int worker, Axes axes) const { return mesh().index(worker, axes); }
  int stage_of(int worker) const { return worker / pipeline_groups(); }
  int pipeline_group_of(int worker) const { return worker % pipeline_groups(); }
  int worker(int stage, int pipeline_group) const {
    return stage * pipeline_groups() + pipeline_group;
  }
  int workers_per_rank() const { return workers() / ranks; }
  int rank_of(int worker) const { return worker / workers_per_rank(); }
};

/// A layout with the topology's axes, and as yet no schedule, split or devices.
inline Layout layout_frame(const Topology::Parallel& parallel, int ranks, int replicas) {
  return {.ranks = ranks,
          .replicas = replicas,
          .context = parallel.sequence,
          .tensor = parallel.tensor,
          .sequence_mode = parallel.sequence_mode,
          .zero = parallel.zero,
          .zero_group = parallel.zero_group,
          .zero_parameters = parallel.zero_parameters,
          .prefetch = parallel.prefetch.value_or(1),
          .expert = parallel.expert};
}

}  // namespace actorpp
