#pragma once

#include <map>
#include <string>
#include <vector>

#include "actorpp/events.hpp"
#include "cost/memory.hpp"

namespace actorpp {

/// By worker, a name for its device where only the topology is known. Without a device map a rank
/// is taken to have one device, as it is by the planner.
std::vector<std::string> assumed_devices(const Topology& topology, const Layout& layout);

/// Holds a layout to parallel.memory_limit, and resolves offload = "auto".
class OffloadFitter {
 public:
  /// `devices` is by worker, and has one name for the workers that share a device.
  OffloadFitter(Topology topology, WorkerParts parts, Layout layout,
                std::vector<std::string> devices, bool trains = true);

  /// What the fullest device needs, with its overhead.
  double needed_bytes(const Topology::Offload& offload) const;

  /// The topology's own offload, or for "auto" the least whole percentage that fits: first of the
  /// optimizer's state, then of the parameters. If none fits, the one that comes nearest.
  Topology::Offload fit(double limit_bytes) const;

  /// Throws InputError, with the least limit that can be met, unless `fit` meets this one.
  void require_fit(double limit_bytes) const;

  /// From now on, estimates are corrected by their error in a step that ran with `offload`.
  /// Without `may_lower`, a peak below the estimate changes nothing.
  void correct(const Topology::Offload& offload, const std::vector<WorkerProfile>& workers,
               bool may_lower);

 private:
  using RankAndDevice = std::pair<int, std::string>;

  MemoryModel memory_with(const Topology::Offload& offload) const;
  std::map<RankAndDevice, double> tensor_bytes(const MemoryModel& memory) const;
  Topology::Offload least_fitting(double limit_bytes) const;

  Topology topology_;
  WorkerParts parts_;
  Layout layout_;
  std::vector<std::string> devices_;
  bool gpus_;
  bool trains_;  // else there are no gradients and no optimizer state
  std::map<RankAndDevice, double> errors_;
};

}  // namespace actorpp
