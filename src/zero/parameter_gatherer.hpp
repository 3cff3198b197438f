#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <utility>

#include "comm/process_group.hpp"
#include "program/instruction.hpp"
#include "zero/bucket_state.hpp"
#include "zero/unsharded_view.hpp"
#include "zero/worker_groups.hpp"

namespace actorpp {

/// Runs the worker's next instructions, from within a layer, until `done`.
using RunUntil = std::function<void(const std::function<bool()>& done)>;

/// A bucket's row units, if it has any, as the program puts each in `rows`.
RowBlocks row_blocks(const BucketState& state, const at::Tensor& rows, const RunUntil& run_until);

/// Carries out Unshard, WaitUnshard and Reshard: it makes weights whole on the device, from the
/// other data-parallel workers and from the host's memory.
class ParameterGatherer {
 public:
  ParameterGatherer(const Buckets& buckets, const DataParallelGroups& groups, Stream& stream,
                    Memory memory, RunUntil run_until)
      : buckets_(buckets),
        groups_(groups),
        stream_(stream),
        memory_(memory),
        run_until_(std::move(run_until)) {}

  /// Completes `view`, which `layer` is about to be made with.
  void attach(int layer, int bucket, BucketView& view);
  void detach(int layer, int bucket) { views_.erase({layer, bucket}); }

  void run(const Unshard& unshard);
  void run(const WaitUnshard& wait);
  void run(const Reshard& reshard);

 private:
  struct Pending {
    at::Tensor buffer;
    DeviceEventPtr uploaded;
    std::vector<Work> gathers;
  };

  const Buckets& buckets_;
  const DataParallelGroups& groups_;
  Stream& stream_;
  Memory memory_;
  RunUntil run_until_;
  std::unique_ptr<Stream> upload_stream_;
  std::deque<Pending> pending_;
  std::map<std::pair<int, int>, UnshardedView> views_;  // by layer and bucket
  at::Tensor rows_;                                     // the row unit that is unsharded
};

}  // namespace actorpp
