#pragma once

#include <memory>
#include <optional>

#include "comm/process_group.hpp"
#include "spec/model_spec.hpp"

namespace actorpp {

/// One of a worker's groups. Both are null if it is alone there.
struct WorkerGroup {
  std::unique_ptr<ProcessGroup> exact;
  std::unique_ptr<ProcessGroup> in_fp8;  // only under fp8.communication = "all"

  ProcessGroup* get() const { return in_fp8 ? in_fp8.get() : exact.get(); }
};

/// The groups that a worker's buckets are sharded and reduced over.
struct DataParallelGroups {
  WorkerGroup dense;
  std::optional<WorkerGroup> experts;  // only under expert parallelism

  const WorkerGroup& of(const BucketSpec& bucket) const {
    return experts && bucket.of_experts ? *experts : dense;
  }
};

}  // namespace actorpp
