#pragma once

#include <functional>
#include <memory>

#include "comm/transport.hpp"
#include "engine/assignment.hpp"
#include "protocol/placement.hpp"
#include "protocol/supervisor_machine.hpp"
#include "store/checkpoint.hpp"

namespace actorpp {

/// What only the supervisor's rank needs. The callbacks run on the supervisor's thread.
struct Supervision {
  protocol::Job job;
  CheckpointState checkpoint;  // what every checkpoint of this run has in common
  ExportSources export_sources;
  std::function<void(const Event&)> on_event = [](const Event&) {};
  std::function<void(int64_t)> on_token = [](int64_t) {};
};

struct JobSetup {
  std::shared_ptr<const Placement> placement;
  Assignment assignment;
  Supervision supervision;
  /// Polled on the calling thread. Once it is true on any rank, training stops after the step.
  std::function<bool()> stop_requested = [] { return false; };
};

/// Runs this rank's actors until the job is over. All ranks call it, and get the same answer.
protocol::Stop run_job(const JobSetup& setup, Transport& transport);

}  // namespace actorpp
