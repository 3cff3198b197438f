#include "plan/memory.hpp"

#include <algorithm>

namespace actorpp {
namespace {

/// What one sample takes in a piece, in each phase of its life.
struct PieceBytes {
  double saved = 0;       // from F to B
  double queued = 0;      // from B to W
  double peak_fused = 0;  // during a fused backward
  double peak_split = 0;  // during B
};

PieceBytes piece_bytes(const ModelSpec& model, const PieceLayers& piece) {
  PieceBytes bytes;
  for (int layer = piece.first; layer < piece.end; ++layer) {
    bytes.saved += held_bytes(model, layer, piece.recomputes(model, layer));
  }
  double earlier = bytes.saved;
  for (int layer = piece.end - 1; layer >= piece.first; --layer) {
    earlier -= held_bytes(model, layer, piece.recomputes(model, layer));
    const double working = earlier + backward_bytes(model, layer);
    bytes.peak_fused = std::max(bytes.peak_fused, working);
    bytes.peak_split = std::max(bytes.peak_split, working + bytes.queued);
    bytes.queued += model.layers[layer].load.queued_bytes;
  }
  return bytes;
}

int optimizer_copies(const Topology::Optimizer& optimizer) {
  if (optimizer.algorithm == Topology::Algorithm::AdamW) return 2;
  return optimizer.momentum != 0 ? 1 : 0;
}

}  // namespace

WorkerMemory MemoryModel::state(const std::vector<int>& layers, int replicas) const {
  const HeldElements held = held_elements(model_, layers);
  constexpr double bytes = element_bytes;
  WorkerMemory memory{.weights = bytes * held.weights,
                      .gradients = bytes * held.gradients,
                      .optimizer = bytes * held.trained * optimizer_copies(topology_.optimizer)};
  // Beside the masters: a bf16 copy, and each fp8 matrix in both of its layouts.
  if (model_.precision != Topology::Precision::Fp32) memory.weights += 2.0 * held.weights;
  for (const int layer : layers) memory.weights += 2.0 * model_.layers[layer].load.fp8_weights;
  if (topology_.checkpoint.every > 0 && !accelerator_) {
    const int copies = optimizer_copies(topology_.optimizer);
    for (const int layer : layers) {
      for (const int index : model_.layers[layer].buckets) {
        const BucketSpec& bucket = model_.buckets[index];
        if (bucket.layers.front() != layer) continue;  // a shared bucket's first user saves it
        memory.checkpoint +=
            bytes * bucket.elements * (bucket.trainable ? 1 + copies : 1) / replicas;
      }
    }
  }
  return memory;
}

WorkerMemory MemoryModel::stage(const Layout& layout, const std::vector<PieceLayers>& pieces,
                                int stage) const {
  std::vector<int> layers;
  std::vector<PieceBytes> bytes(pieces.size());
  for (size_t piece = 0; piece < pieces.size(); ++piece) {
    if (layout.schedule.stage_of_piece[piece] != stage) continue;
    bytes[piece] = piece_bytes(model_, pieces[piece]);
    for (int layer = pieces[piece].first; layer < pieces[piece].end; ++layer) {
      layers.push_back(layer);
    }
  }
  WorkerMemory memory = state(layers, layout.replicas);

  const int64_t all_samples = replica_samples(topology_, layout.replicas);
  double held = 0;
  for (const Action& action : layout.schedule.actions[stage]) {
    const double samples = samples_in(action.microbatch, all_samples, layout.schedule.chunks);
    const PieceBytes& piece = bytes[action.piece];
    const auto pass = [&](double before, double during, double after) {
      memory.activations = std::max(memory.activations, held + samples * (during - before));
      held += samples * (after - before);
    };
    switch (action.kind) {
      case ActionKind::Forward:
        pass(0, piece.saved, piece.saved);
        break;
      case ActionKind::BackwardInput:
        pass(piece.saved, piece.peak_split, piece.queued);
        break;
      case ActionKind::BackwardWeight:
        pass(piece.queued, piece.queued, 0);
        break;
      case ActionKind::Backward:
        pass(piece.saved, piece.peak_fused, 0);
        break;
    }
  }
  return memory;
}

WorkerMemory MemoryModel::stage(const Layout& layout, int stage) const {
  return this->stage(layout, piece_layers(model_, layout), stage);
}

std::vector<WorkerMemory> MemoryModel::stages(const Layout& layout) const {
  const std::vector<PieceLayers> pieces = piece_layers(model_, layout);
  std::vector<WorkerMemory> memory(layout.stages());
  for (int index = 0; index < layout.stages(); ++index) {
    memory[index] = stage(layout, pieces, index);
  }
  return memory;
}

std::vector<double> MemoryModel::ranks(const Layout& layout) const {
  const std::vector<WorkerMemory> by_stage = stages(layout);
  std::vector<double> bytes(layout.ranks, process_bytes);
  for (int worker = 0; worker < layout.workers(); ++worker) {
    bytes[layout.rank_of(worker)] += by_stage[layout.stage_of(worker)].total();
  }
  return bytes;
}

bool MemoryModel::fit_recompute(Layout& layout, double worker_bytes) const {
  layout.recompute.assign(layout.blocks.size(), 0);
  std::vector<PieceLayers> pieces = piece_layers(model_, layout);
  for (int index = 0; index < layout.stages(); ++index) {
    // A stage's earliest piece holds its activations longest, so recomputing there saves most.
    size_t piece = 0;
    while (stage(layout, pieces, index).total() > worker_bytes) {
      while (piece < pieces.size() && (layout.schedule.stage_of_piece[piece] != index ||
                                       layout.recompute[piece] == layout.blocks[piece])) {
        ++piece;
      }
      if (piece == pieces.size()) return false;
      ++layout.recompute[piece];
      pieces = piece_layers(model_, layout);
    }
  }
  return true;
}

}  // namespace actorpp
