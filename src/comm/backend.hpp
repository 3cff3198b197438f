#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>

#include "comm/inbox.hpp"
#include "comm/payload.hpp"
#include "comm/process_group.hpp"
#include "comm/progress_monitor.hpp"
#include "comm/transport.hpp"
#include "program/groups.hpp"

namespace actorpp {

/// How a worker reaches the rest of the job. All are safe on any thread.
struct WorkerContext {
  std::function<void(protocol::Envelope)> post;
  std::function<double()> now;
  /// The job cannot end in order.
  std::function<void(const std::string& text)> abort;
  Inbox* inbox = nullptr;  // this worker's
  ProgressMonitor* monitor = nullptr;
  Stream* group_stream = nullptr;  // which only its replica group actor uses
  bool barrier = true;             // pipeline.barrier
};

using MpiGroups = std::map<std::pair<int, GroupKind>, MpiCollectives>;  // by worker

/// All ranks call it. MPI joins only processes, so a group with two members on one rank is left to
/// messages, and `notify` is told.
MpiGroups split_mpi_groups(Transport& transport, const Layout& layout, const Notify& notify);

/// One worker's communication: the actors' messages, and MPI's collectives for `mpi_groups`.
class CommBackend {
 public:
  /// The first two must outlive it. The worker computes on `stream`, and its thread makes every
  /// call.
  CommBackend(const WorkerContext& context, Stream& stream, MpiGroups mpi_groups = {})
      : context_(context), stream_(stream), mpi_groups_(std::move(mpi_groups)) {}
  virtual ~CommBackend() = default;

  /// All workers call it, before anything else.
  virtual void open() {}
  virtual std::unique_ptr<ProcessGroup> make_group(const GroupSpec& spec);

  /// To another stage, which passes what `envelope` brings it to `receive`.
  virtual void send(int stage, protocol::Envelope envelope, Values values);
  virtual void receive(int /*stage*/, protocol::Envelope& /*envelope*/) {}
  /// Makes the compute stream wait for every send.
  virtual void finish_sends() {}
  /// Once the device has done its work. Throws JobEnded if a collective ended without its result.
  virtual void check_results() {}

 protected:
  const WorkerContext& context_;
  Stream& stream_;
  MpiGroups mpi_groups_;
};

}  // namespace actorpp
