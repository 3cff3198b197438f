#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "actorpp/topology.hpp"
#include "mesh/layout.hpp"
#include "protocol/messages.hpp"

namespace actorpp::protocol {

/// The least that stall_timeout = "auto" is.
inline constexpr double least_auto_stall_seconds = 300;

/// Between a rank's Heartbeats.
double heartbeat_seconds(const Topology::Supervisor& settings);

/// Finds a job whose ranks are all alive, and none of whose workers makes progress. One worker's
/// silence shows nothing, since it may be waiting for a slow one.
class StallDetector {
 public:
  StallDetector(const Topology::Supervisor& settings, const Layout& layout);

  /// With null, nothing is awaited. Orders that wait for a disk are not watched either.
  void watch(const Order* order);
  void note_step(double seconds) { longest_step_ = std::max(longest_step_, seconds); }

  /// Returns what to tell the user, if the job has stalled.
  std::optional<std::string> receive(const Heartbeat& heartbeat, double now);

 private:
  struct Report {
    WorkerProgress progress;
    double heard_at = 0;
  };

  std::string describe_workers(WorkerProgress::State state) const;

  Topology::Supervisor settings_;
  int workers_per_rank_;
  int pipeline_groups_;
  std::vector<Report> reports_;  // by worker
  bool watching_ = false;
  std::optional<int64_t> step_;
  double quiet_seconds_ = 0;
  double longest_step_ = 0;
};

}  // namespace actorpp::protocol
