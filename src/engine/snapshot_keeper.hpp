#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "engine/assignment.hpp"

namespace actorpp {

/// Writes one worker's parts of snapshots, and reads the one that it resumes from.
///
/// The state does not change between two updates, so a thread of the lowest priority copies it from
/// where it is, in the time that the step leaves idle.
class SnapshotKeeper {
 public:
  /// The first two must outlive it.
  SnapshotKeeper(const Assignment& assignment, const WorkerContext& context, Device& device,
                 int worker, int workers);

  /// Null unless the run resumes from a snapshot. Only the worker's thread may read it.
  std::shared_ptr<const TensorSource> resumed() const;

  /// `state` are views, which the device has written by `ready`.
  void start(const protocol::Snapshot& snapshot, std::vector<TensorSlice> state,
             DeviceEventPtr ready);
  /// Before the state changes or moves. It copies what is left on this thread.
  void finish();

 private:
  struct Copy {
    protocol::Snapshot snapshot;
    std::vector<TensorSlice> state;
    DeviceEventPtr ready;
    std::optional<SliceWriter> file;
  };

  void run(const std::stop_token& stop);
  /// Needs `mutex_` and a `copy_`, which it ends with the last piece.
  void copy_some();

  const Assignment& assignment_;
  const SnapshotSetup& setup_;
  const WorkerContext& context_;
  Device& device_;
  int worker_;
  int workers_;

  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::optional<Copy> copy_;
  std::atomic<bool> finishing_ = false;
  std::jthread thread_;
};

}  // namespace actorpp
