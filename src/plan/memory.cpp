#include "plan/memory.hpp"

#include <algorithm>
#include <utility>

#include "spec/precision.hpp"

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

MemoryModel::MemoryModel(const Topology& topology, WorkerParts parts, bool accelerator)
    : parts_(std::move(parts)),
      batch_size_(topology.train.batch_size),
      optimizer_slots_(optimizer_copies(topology.optimizer)),
      zero_(topology.parallel.zero),
      offload_(topology.parallel.offload),
      saves_checkpoints_(topology.checkpoint.every > 0),
      accelerator_(accelerator) {
  const ModelSpec& part = parts_.busiest();
  for (int layer = 0; layer < std::ssize(part.layers); ++layer) {
    if (part.layers[layer].kind != LayerKind::Block) continue;
    const HeldElements held = held_elements(part, {layer});
    largest_block_.weights = std::max(largest_block_.weights, held.weights);
    largest_block_.gradients = std::max(largest_block_.gradients, held.gradients);
  }
}

WorkerMemory MemoryModel::state(const ModelSpec& part, const std::vector<int>& layers,
                                int copies) const {
  const HeldElements held = held_elements(part, layers);
  constexpr double bytes = element_bytes;
  const auto share_from = [&](int zero) { return zero_ >= zero ? 1.0 / copies : 1; };
  const bool casts = part.precision != Topology::Precision::Fp32;
  const double readable = share_from(3) * held.weights * activation_bytes(part);
  const double masters = casts ? share_from(1) * bytes * held.weights : 0;
  const double moments = share_from(1) * bytes * held.trained * optimizer_slots_;
  WorkerMemory memory{
      .weights = (1 - offload_.parameters) * readable + (1 - offload_.optimizer) * masters,
      .gradients = share_from(2) * bytes * held.gradients,
      .optimizer = (1 - offload_.optimizer) * moments,
      .offloaded = offload_.parameters * readable + offload_.optimizer * (masters + moments)};
  for (const int layer : layers) {
    // Each fp8 matrix, in both of its layouts. Those of lent weights last for one product.
    if (!lends_weights(copies)) memory.weights += 2.0 * part.layers[layer].load.fp8_weights;
    for (const int index : part.layers[layer].buckets) {
      const BucketSpec& bucket = part.buckets[index];
      // A shared bucket's first user saves it, and those who hold the same values share that.
      if (!saves_checkpoints_ || bucket.layers.front() != layer) continue;
      memory.checkpoint += bytes * bucket.elements * (bucket.trainable ? 1 + optimizer_slots_ : 1) /
                           copies / bucket.sharers.count;
    }
  }
  if (accelerator_) {
    memory.host = std::exchange(memory.checkpoint, 0) + std::exchange(memory.offloaded, 0);
  }
  return memory;
}

// Blocks that are in use, leaving or arriving. A table over the vocabulary goes in such pieces too.
WorkerMemory MemoryModel::in_transit(int copies) const {
  const int zero = copies > 1 ? zero_ : 0;
  const double weight_blocks = lends_weights(copies) ? 2 : std::min(zero, 1);
  const double gradient_blocks = zero >= 2 ? 3 : zero;
  return {.weights = weight_blocks * largest_block_.weights * activation_bytes(parts_.busiest()),
          .gradients = gradient_blocks * largest_block_.gradients * element_bytes};
}

WorkerMemory MemoryModel::worker(const ModelSpec& part, const Layout& layout,
                                 const std::vector<PieceLayers>& pieces, int stage) const {
  std::vector<int> layers;
  std::vector<PieceBytes> bytes(pieces.size());
  for (size_t piece = 0; piece < pieces.size(); ++piece) {
    if (layout.schedule.stage_of_piece[piece] != stage) continue;
    bytes[piece] = piece_bytes(part, pieces[piece]);
    for (int layer = pieces[piece].first; layer < pieces[piece].end; ++layer) {
      layers.push_back(layer);
    }
  }
  WorkerMemory memory = state(part, layers, layout.copies());
  const WorkerMemory lent = in_transit(layout.copies());
  memory.weights += lent.weights;
  memory.gradients += lent.gradients;

  const int64_t all_samples = (batch_size_ + layout.replicas - 1) / layout.replicas;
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

WorkerMemory MemoryModel::stage(const Layout& layout, const std::vector<PieceLayers>& pieces,
                                int stage) const {
  WorkerMemory fullest;
  for (const ModelSpec& part : parts_.distinct()) {
    const WorkerMemory memory = worker(part, layout, pieces, stage);
    if (memory.total() >= fullest.total()) fullest = memory;
  }
  return fullest;
}

WorkerMemory MemoryModel::stage(const Layout& layout, int stage) const {
  return this->stage(layout, piece_layers(parts_.busiest(), layout), stage);
}

std::vector<WorkerMemory> MemoryModel::stages(const Layout& layout) const {
  const std::vector<PieceLayers> pieces = piece_layers(parts_.busiest(), layout);
  std::vector<WorkerMemory> memory(layout.stages());
  for (int index = 0; index < layout.stages(); ++index) {
    memory[index] = stage(layout, pieces, index);
  }
  return memory;
}

std::vector<WorkerMemory> MemoryModel::workers(const Layout& layout) const {
  const std::vector<PieceLayers> pieces = piece_layers(parts_.busiest(), layout);
  std::vector<WorkerMemory> memory;
  memory.reserve(layout.workers());
  for (int stage = 0; stage < layout.stages(); ++stage) {
    std::vector<WorkerMemory> by_part;
    for (const ModelSpec& part : parts_.distinct()) {
      by_part.push_back(worker(part, layout, pieces, stage));
    }
    for (int lane = 0; lane < layout.lanes(); ++lane) {
      memory.push_back(by_part[parts_.index_of(lane)]);
    }
  }
  return memory;
}

std::vector<double> MemoryModel::ranks(const Layout& layout) const {
  std::vector<double> bytes(layout.ranks, process_bytes);
  for (int index = 0; const WorkerMemory& memory : workers(layout)) {
    bytes[layout.rank_of(index++)] += memory.total();
  }
  return bytes;
}

bool MemoryModel::fit_recompute(Layout& layout, double worker_bytes, double host_bytes) const {
  layout.recompute.assign(layout.blocks.size(), 0);
  std::vector<PieceLayers> pieces = piece_layers(parts_.busiest(), layout);
  for (int index = 0; index < layout.stages(); ++index) {
    // A stage's earliest piece holds its activations longest, so recomputing there saves most.
    size_t piece = 0;
    for (WorkerMemory memory = stage(layout, pieces, index);
         memory.total() > worker_bytes || memory.host > host_bytes;
         memory = stage(layout, pieces, index)) {
      if (memory.total() - memory.activations > worker_bytes || memory.host > host_bytes) {
        return false;
      }
      while (piece < pieces.size() && (layout.schedule.stage_of_piece[piece] != index ||
                                       layout.recompute[piece] == layout.blocks[piece])) {
        ++piece;
      }
      if (piece == pieces.size()) return false;
      ++layout.recompute[piece];
      pieces = piece_layers(parts_.busiest(), layout);
    }
  }
  return true;
}

}  // namespace actorpp
