#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "actorpp/objective.hpp"
#include "actorpp/optimizer.hpp"
#include "actorpp/topology.hpp"
#include "comm/backend.hpp"
#include "data/samples.hpp"
#include "nn/layer.hpp"
#include "store/slice_files.hpp"
#include "store/snapshots.hpp"
#include "store/starting_weights.hpp"
#include "store/tensor_source.hpp"

namespace actorpp {

struct SnapshotSetup {
  SnapshotFolder folder;
  uint64_t start = 0;
  int rank = 0;
  std::optional<int> backup_rank;  // on another host
  /// Any part of the snapshot that the run resumes from. Its tensors come before the `sources`.
  std::optional<protocol::SnapshotPart> resumed;
  Shapes resumed_shapes;
};

/// What the workers of a rank share, and only read.
struct Assignment {
  Topology topology;
  bool training = true;  // without it there are no gradients and no optimizer state
  at::ScalarType export_type = at::kFloat;

  /// The first that has a tensor gives it. A weight that none has is initialized.
  TensorSources sources;
  TensorSources reference_sources;  // likewise, of the model that an Objective refers to
  std::optional<SnapshotSetup> snapshots;

  std::shared_ptr<const Samples> train_data;  // only on ranks that hold the first piece
  std::shared_ptr<const Samples> eval_data;
  std::optional<Optimizer> optimizer;  // in place of the topology's
  std::optional<Objective> objective;  // in place of the cross-entropy

  Backend backend = Backend::Messages;
  MpiGroups mpi_groups;
  bool cuda_graphs = false;
  int64_t gpu_bytes = 0;                 // this rank's share of a GPU
  double tensor_limit_bytes = HUGE_VAL;  // what parallel.memory_limit leaves for its tensors there

  std::function<decltype(make_layer)> layer_factory = make_layer;
};

}  // namespace actorpp
