#pragma once

#include <string>
#include <vector>

#include "actorpp/schedule.hpp"
#include "actorpp/topology.hpp"

namespace actorpp {

/// A worker's place along each axis.
struct Seat {
  int stage = 0;
  int replica = 0;
  int sequence = 0;
  int tensor = 0;
};

/// Who does what, with every `auto` resolved. Workers count tensor fastest, then sequence, replica
/// and stage, and a rank hosts a consecutive run of them. A lane is one worker of each stage, all
/// in the same place within it: a microbatch stays in its lane.
struct Layout {
  int ranks = 1;
  int replicas = 1;
  int sequence = 1;
  int tensor = 1;
  Topology::SequenceMode sequence_mode = Topology::SequenceMode::None;
  int zero = 0;
  Schedule schedule;
  std::vector<int> blocks;           // by piece
  std::vector<int> recompute;        // by piece: how many of its first blocks are recomputed
  std::vector<std::string> devices;  // by worker: "cpu"

  int stages() const { return schedule.stages(); }
  /// How many workers hold each part of the model.
  int copies() const { return replicas * sequence; }
  int lanes() const { return copies() * tensor; }
  int workers() const { return stages() * lanes(); }

  int worker(int stage, int lane) const { return stage * lanes() + lane; }
  int worker(const Seat& seat) const {
    return worker(seat.stage, (seat.replica * sequence + seat.sequence) * tensor + seat.tensor);
  }
  int stage_of(int worker) const { return worker / lanes(); }
  int lane_of(int worker) const { return worker % lanes(); }
  int copy_of(int worker) const { return lane_of(worker) / tensor; }
  int replica_of(int worker) const { return copy_of(worker) / sequence; }
  Seat seat_of(int worker) const {
    return {stage_of(worker), replica_of(worker), copy_of(worker) % sequence, worker % tensor};
  }

  int workers_per_rank() const { return workers() / ranks; }
  int rank_of(int worker) const { return worker / workers_per_rank(); }
};

}  // namespace actorpp
