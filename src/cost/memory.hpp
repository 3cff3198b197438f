#pragma once

#include <cstdint>
#include <limits>
#include <vector>

#include "actorpp/topology.hpp"
#include "cost/costs.hpp"
#include "cost/worker_parts.hpp"
#include "mesh/layout.hpp"
#include "spec/model_spec.hpp"

namespace actorpp {

/// A process before it holds a tensor, as measured for a CPU run.
inline constexpr double process_bytes = 150e6;

/// The newest whole snapshot and the one that is being written, of a worker and of one on another
/// host.
inline constexpr int snapshot_copies = 4;

/// One worker's peak. Sizes are doubles because an absurd topology's would overflow integers.
struct WorkerMemory {
  double weights = 0;
  double gradients = 0;
  double optimizer = 0;
  double checkpoint = 0;  // the copy that is written in the background
  double offloaded = 0;
  double activations = 0;
  /// For an accelerator, the checkpoint's copy and what is offloaded count here instead.
  double host = 0;
  double snapshots = 0;  // in the host's shared memory, so in no process's and not in `total`

  double total() const {
    return weights + gradients + optimizer + checkpoint + offloaded + activations;
  }
};

/// Predicts memory for any stages, replicas, schedule and split, under the topology's other axes.
/// It keeps no reference to its arguments.
class MemoryModel {
 public:
  MemoryModel(const Topology& topology, const ModelSpec& model, bool accelerator)
      : MemoryModel(topology, WorkerParts(model, topology.parallel), accelerator) {}
  MemoryModel(const Topology& topology, WorkerParts parts, bool accelerator);

  const WorkerParts& parts() const { return parts_; }

  /// What the busiest part's worker keeps of `layers` from step to step.
  WorkerMemory state(const std::vector<int>& layers, int data_parallel) const {
    return state(parts_.busiest(), layers, data_parallel);
  }
  /// The unsharded weights and gradients that running layers have under ZeRO and offload.
  WorkerMemory in_transit(int data_parallel) const;

  /// What a microbatch leaves in a layer of `part` from F to B, and from B to W.
  double saved_bytes(const ModelSpec& part, int layer, bool recomputed, double samples) const;
  double queued_bytes(const ModelSpec& part, int layer, double samples) const;
  /// The most that a microbatch takes in a layer of `part` while it runs.
  double working_bytes(const ModelSpec& part, int layer, double samples) const;

  /// What a GPU that holds `tensor_bytes` needs beside them: CUDA's context, NCCL's buffers and the
  /// allocator's fragmentation. Only the ranks and axes of `frame` count, and the workers of a
  /// single rank need no NCCL. It is 0 on the CPU.
  double overhead_bytes(const Layout& frame, int stages, double tensor_bytes) const;
  /// What is left for a rank's workers of the `device_bytes` that it has.
  double tensor_room(const Layout& frame, int stages, double device_bytes) const;

  /// Of each stage's fullest worker.
  std::vector<WorkerMemory> stages(const Layout& layout) const;
  std::vector<WorkerMemory> workers(const Layout& layout) const;
  /// What a run reports for each rank: its process on the CPU, or its fullest GPU.
  std::vector<double> ranks(const Layout& layout) const;

  /// Sets the least recomputing that keeps every worker within the limits; false if none does.
  bool fit_recompute(Layout& layout, double worker_bytes,
                     double host_bytes = std::numeric_limits<double>::infinity()) const;

 private:
  /// How many of the data-parallel workers ZeRO shards over.
  int shards(int data_parallel, bool of_experts = false) const {
    const int all =
        parallel_.zero_group ? *parallel_.zero_group * parallel_.sequence : data_parallel;
    return of_experts ? std::max(1, all / parallel_.expert) : all;
  }
  /// `sharded`: ZeRO 3 shards the weights in question.
  bool reshards_weights(int data_parallel, bool sharded, bool of_experts = false) const {
    return (parallel_.zero == 3 && shards(data_parallel, of_experts) > 1 && sharded) ||
           parallel_.offload.parameters > 0;
  }
  WorkerMemory state(const ModelSpec& part, const std::vector<int>& layers,
                     int data_parallel) const;
  WorkerMemory worker(const ModelSpec& part, const Layout& layout,
                      const std::vector<PieceLayers>& pieces, int stage) const;
  WorkerMemory stage(const Layout& layout, const std::vector<PieceLayers>& pieces, int stage) const;

  WorkerParts parts_;
  std::array<HeldElements, 2> largest_block_;  // without its experts, and those
  std::vector<bool> sharded_weights_;          // by layer
  int64_t batch_size_;
  int optimizer_slots_;
  Topology::Parallel parallel_;
  bool saves_checkpoints_;
  bool takes_snapshots_;
  bool barrier_;
  bool accelerator_;
  bool chunks_logits_;
};

}  // namespace actorpp
