#pragma once

#include <string>
#include <vector>

#include "actorpp/schedule.hpp"

namespace actorpp {

/// Who does what, with every `auto` resolved. Workers count replicas fastest, then stages, and a
/// rank hosts a consecutive run of them.
struct Layout {
  int ranks = 1;
  int replicas = 1;
  Schedule schedule;
  std::vector<int> blocks;           // by piece
  std::vector<int> recompute;        // by piece: how many of its first blocks are recomputed
  std::vector<std::string> devices;  // by worker: "cpu"

  int stages() const { return schedule.stages(); }
  int workers() const { return stages() * replicas; }
  int worker(int stage, int replica) const { return stage * replicas + replica; }
  int stage_of(int worker) const { return worker / replicas; }
  int replica_of(int worker) const { return worker % replicas; }
  int workers_per_rank() const { return workers() / ranks; }
  int rank_of(int worker) const { return worker / workers_per_rank(); }
};

}  // namespace actorpp
