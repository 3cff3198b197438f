#include "engine/snapshot_keeper.hpp"

#include <fmt/format.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/bytes.hpp"
#include "device/failure.hpp"
#include "device/threads.hpp"

namespace actorpp {

SnapshotKeeper::SnapshotKeeper(const Assignment& assignment, const WorkerContext& context,
                               Device& device, int worker, int workers)
    : assignment_(assignment),
      setup_(assignment.snapshots.value()),
      context_(context),
      device_(device),
      worker_(worker),
      workers_(workers),
      thread_([this](const std::stop_token& stop) { run(stop); }) {}

std::shared_ptr<const TensorSource> SnapshotKeeper::resumed() const {
  if (!setup_.resumed) return nullptr;
  const auto locate = [this](PartLocation location) {
    protocol::SnapshotPart part = *setup_.resumed;
    part.worker = location.part;
    if (!setup_.folder.has(part)) {
      context_.post({{protocol::Role::Snapshots, setup_.rank},
                     protocol::CopySnapshot{part, location.rank, setup_.rank, part.step, worker_}});
      context_.inbox->take(protocol::snapshot_copied);
    }
    return setup_.folder.file_of(part);
  };
  return open_indexed_slices(snapshot_index_file(assignment_.topology.output.dir),
                             setup_.resumed_shapes, locate);
}

void SnapshotKeeper::start(const protocol::Snapshot& snapshot, std::vector<TensorSlice> state,
                           DeviceEventPtr ready) {
  const std::scoped_lock lock(mutex_);
  copy_.emplace(snapshot, std::move(state), std::move(ready));
  finishing_ = false;
  changed_.notify_one();
}

// Where other programs keep the cores busy, the background thread would take far longer.
void SnapshotKeeper::finish() {
  finishing_ = true;
  const std::scoped_lock lock(mutex_);
  while (copy_) copy_some();
}

void SnapshotKeeper::run(const std::stop_token& stop) {
  constexpr int lowest_priority = 19;
  setpriority(PRIO_PROCESS, gettid(), lowest_priority);  // on Linux, of this thread alone
  use_threads_here(1);
  std::unique_ptr<Stream> stream;
  std::unique_lock lock(mutex_);
  while (changed_.wait(lock, stop, [&] { return copy_ && !finishing_; }) &&
         !stop.stop_requested()) {
    const std::string failure = failure_in([&] {
      if (!stream) stream = device_.make_stream(Device::Priority::Transfer);
      stream->enter();
      stream->await(std::exchange(copy_->ready, nullptr));
    });
    // The worker's thread meets the device's error too, and reports it.
    if (!failure.empty()) return;
    copy_some();
  }
}

void SnapshotKeeper::copy_some() {
  const protocol::Snapshot snapshot = copy_->snapshot;
  const protocol::SnapshotPart part{setup_.start, snapshot.progress.step, worker_, workers_};
  bool more = false;
  const auto write = [&](const std::filesystem::path& path) {
    if (!copy_->file) {
      setup_.folder.make_room(part, snapshot.kept_step);
      copy_->file.emplace(path, worker_, copy_->state, OutputFile::Medium::Memory);
    }
    more = copy_->file->write_some();
    if (more) return;
    const Receipt receipt = copy_->file->finish();
    setup_.folder.publish(part, receipt.digest.bytes,
                          to_bytes(SnapshotRecord{snapshot.progress, receipt_text(receipt)}));
  };
  const std::string failure = failure_in([&] { setup_.folder.write(part, write); });
  if (more) return;
  copy_.reset();
  if (!failure.empty()) {
    const std::string text =
        fmt::format("rank {}, taking the snapshot of step {}: {}", setup_.rank, part.step, failure);
    context_.post({{protocol::Role::Supervisor}, protocol::Failure{false, text}});
  } else if (const std::optional<int> backup = setup_.backup_rank) {
    context_.post({{protocol::Role::Snapshots, *backup},
                   protocol::CopySnapshot{part, setup_.rank, *backup, snapshot.kept_step}});
  } else {
    context_.post({{protocol::Role::Supervisor}, protocol::Snapshotted{}});
  }
}

}  // namespace actorpp
