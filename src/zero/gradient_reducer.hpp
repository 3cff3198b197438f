#pragma once

#include <map>
#include <memory>
#include <tuple>
#include <utility>
#include <vector>

#include "comm/backend.hpp"
#include "zero/parameter_gatherer.hpp"
#include "zero/worker_groups.hpp"

namespace actorpp {

/// Carries out the instructions that take a gradient from its layer to the optimizer.
class GradientReducer {
 public:
  GradientReducer(const Buckets& buckets, const Sharding& sharding, CommBackend& backend,
                  const DataParallelGroups& data_parallel, Memory memory, RunUntil run_until)
      : buckets_(buckets),
        sharding_(sharding),
        backend_(backend),
        data_parallel_(data_parallel),
        memory_(memory),
        run_until_(std::move(run_until)) {}

  /// `placement` must last until the next call.
  void place(const Placement& placement);
  /// Completes `view`, which `layer` is about to be made with.
  void attach(int layer, int bucket, BucketView& view);
  void detach(int layer, int bucket) { views_.erase({layer, bucket}); }

  void run(const AllocateGradient& allocate);
  void run(const ReduceGradient& reduce);
  void run(const WaitReduce& wait);
  void run(const SumUses& sum) const;
  /// The sum of squares of each of `shards`, as one float64 tensor on the device.
  at::Tensor squares(const std::vector<NormShard>& shards) const;

 private:
  ProcessGroup& group_for(const ReduceGradient& reduce);
  std::vector<int> uses(int bucket) const;

  const Buckets& buckets_;
  const Sharding& sharding_;
  CommBackend& backend_;
  const DataParallelGroups& data_parallel_;
  Memory memory_;
  RunUntil run_until_;
  const Placement* placement_ = nullptr;

  /// By kind, bucket and layer, which are -1 for a group that serves all.
  std::map<std::tuple<GroupKind, int, int>, std::unique_ptr<ProcessGroup>> groups_;
  std::map<std::pair<int, int>, UnshardedView> views_;  // by layer and bucket
  at::Tensor rows_;                                     // the row unit that is being written
  std::map<int, Work> reductions_;                      // by number
};

}  // namespace actorpp
