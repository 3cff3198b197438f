#pragma once

#include <mpi.h>

#include <functional>
#include <map>
#include <set>

#include "comm/doorbell.hpp"

namespace actorpp {

/// How long to sleep between polls after `waited_seconds` of waiting: a small share of that.
double poll_pause_seconds(double waited_seconds);

/// Polls with back-off. MPI's own waits spin, and starve the ranks that share the cores.
void poll_until(const std::function<bool()>& done);

/// What a rank shares with the others on its node. Making and destroying it are collective.
class MpiNode {
 public:
  explicit MpiNode(MPI_Comm communicator);
  MpiNode(const MpiNode&) = delete;
  MpiNode& operator=(const MpiNode&) = delete;
  ~MpiNode();

  /// Null for a rank on another node.
  Doorbell* doorbell(int rank) const;
  int ranks() const { return static_cast<int>(doorbells_.size()); }
  /// That any of them may use, within the cgroup's quota.
  double cores() const { return cores_; }

  /// A parcel went to `rank`, or came from it. Both ranks must note each other.
  void note_peer(int rank) { peers_.insert(rank); }

  /// This node's steady clock at the instant that the whole job calls zero.
  double clock_origin() const { return clock_origin_; }

 private:
  MPI_Comm communicator_;
  MPI_Win window_ = MPI_WIN_NULL;
  std::map<int, Doorbell*> doorbells_;
  std::set<int> peers_;
  double cores_ = 0;
  double clock_origin_ = 0;
};

}  // namespace actorpp
