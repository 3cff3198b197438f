#pragma once

#include <cstdint>
#include <vector>

#include "actorpp/topology.hpp"
#include "plan/costs.hpp"
#include "protocol/layout.hpp"
#include "spec/model_spec.hpp"

namespace actorpp {

/// A process before it holds a tensor, as measured for a CPU run.
inline constexpr double process_bytes = 150e6;

/// One worker's peak. Sizes are doubles because an absurd topology's would overflow integers.
struct WorkerMemory {
  double weights = 0;
  double gradients = 0;
  double optimizer = 0;
  double checkpoint = 0;  // the copy that is written in the background
  double activations = 0;

  double total() const { return weights + gradients + optimizer + checkpoint + activations; }
};

/// Predicts memory for any layout of one model. It refers to the topology and the model.
class MemoryModel {
 public:
  /// On an `accelerator` the checkpoint's copy is in the host's memory, and is not counted.
  MemoryModel(const Topology& topology, const ModelSpec& model, bool accelerator)
      : topology_(topology), model_(model), accelerator_(accelerator) {}

  /// All but the activations, for a worker that holds `layers`.
  WorkerMemory state(const std::vector<int>& layers, int replicas) const;

  WorkerMemory stage(const Layout& layout, int stage) const;
  std::vector<WorkerMemory> stages(const Layout& layout) const;
  /// Each rank's process and workers.
  std::vector<double> ranks(const Layout& layout) const;

  /// Sets the least recomputing that keeps every worker within `worker_bytes`; false if none does.
  bool fit_recompute(Layout& layout, double worker_bytes) const;

 private:
  WorkerMemory stage(const Layout& layout, const std::vector<PieceLayers>& pieces, int stage) const;

  const Topology& topology_;
  const ModelSpec& model_;
  bool accelerator_;
};

}  // namespace actorpp
