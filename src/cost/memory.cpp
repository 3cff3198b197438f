#include "cost/memory.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <string_view>
#include <utility>

#include "base/range.hpp"
#include "program/shard_layout.hpp"
#include "spec/loss_chunks.hpp"
#include "spec/precision.hpp"

namespace actorpp {
namespace {

// Estimates of what a GPU needs beside the allocator's tensors.
constexpr double context_bytes = 1.5e9;      // CUDA's context, and the kernels that it loads
constexpr double communicator_bytes = 64e6;  // NCCL's buffers
constexpr double fragmentation = 0.05;       // as a fraction of the tensors' bytes

constexpr double cublas_workspace_bytes = 33 << 20;  // LibTorch's, for each stream

/// What a microbatch takes in a piece, in each phase of its life.
struct PieceBytes {
  double saved = 0;       // from F to B
  double queued = 0;      // from B to W
  double peak_fused = 0;  // during a fused backward
  double peak_split = 0;  // during B
};

/// `head_room` is the caller's gradient buffers, which are free while the loss is computed.
PieceBytes piece_bytes(const MemoryModel& memory, const ModelSpec& model, const PieceLayers& piece,
                       double samples, double head_room) {
  PieceBytes bytes;
  for (int layer = piece.first; layer < piece.end; ++layer) {
    bytes.saved += memory.saved_bytes(model, layer, piece.recomputes(model, layer), samples);
  }
  double earlier = bytes.saved;
  for (int layer = piece.end - 1; layer >= piece.first; --layer) {
    earlier -= memory.saved_bytes(model, layer, piece.recomputes(model, layer), samples);
    double working = earlier + memory.working_bytes(model, layer, samples);
    if (model.layers[layer].kind == LayerKind::Head)
      working = std::max(bytes.saved, working - head_room);
    bytes.peak_fused = std::max(bytes.peak_fused, working);
    bytes.peak_split = std::max(bytes.peak_split, working + bytes.queued);
    bytes.queued += memory.queued_bytes(model, layer, samples);
  }
  return bytes;
}

/// What an ordered all-reduce over NCCL receives: the other contributors' shards of a piece's
/// largest bucket. Under ZeRO `in_transit` covers that.
double arriving_bytes(const ModelSpec& part, const Layout& layout, const PieceLayers& piece) {
  int64_t largest = 0;
  for (int layer = piece.first; layout.zero == 0 && layer < piece.end; ++layer) {
    for (const int index : part.layers[layer].buckets) {
      if (part.buckets[index].trainable) largest = std::max(largest, part.buckets[index].elements);
    }
  }
  return (1 - 1.0 / layout.data_parallel()) * element_bytes * largest;
}

/// What Muon takes for its largest matrix, when no activations are left: the update's parts, the
/// whole, two iterates and two Gram matrices, all in bf16.
double muon_bytes(const ModelSpec& part, const std::vector<int>& layers) {
  double most = 0;
  if (part.optimizer.algorithm != Topology::Algorithm::Muon) return most;
  for (const int layer : layers) {
    for (const int index : part.layers[layer].buckets) {
      if (!part.buckets[index].uses_muon()) continue;
      for (const ParameterSpec& parameter : part.buckets[index].parameters) {
        const std::vector<int64_t>& whole = parameter.whole_shape();
        const auto [narrow, wide] = std::minmax(whole.back(), whole[whole.size() - 2]);
        most = std::max(most, 2.0 * narrow * (4 * wide + 2 * narrow));
      }
    }
  }
  return most;
}

/// One for each of a worker's groups.
int communicators(const Layout& frame, int stages) {
  const std::array sizes = {frame.tensor,
                            frame.context,
                            frame.shards(),
                            frame.zero_groups(),
                            stages,
                            frame.expert,
                            frame.expert > 1 ? frame.expert_shards() : 1};
  return static_cast<int>(std::ranges::count_if(sizes, [](int size) { return size > 1; }));
}

}  // namespace

MemoryModel::MemoryModel(const Topology& topology, WorkerParts parts, bool accelerator)
    : parts_(std::move(parts)),
      batch_size_(topology.train.batch_size),
      optimizer_slots_(optimizer_copies(topology.optimizer)),
      parallel_(topology.parallel),
      saves_checkpoints_(topology.checkpoint.every > 0),
      takes_snapshots_(topology.checkpoint.snapshot_every > 0),
      barrier_(topology.pipeline.barrier),
      accelerator_(accelerator),
      chunks_logits_(accelerator && chunks_logits(topology.parallel)) {
  const ModelSpec& part = parts_.busiest();
  sharded_weights_ = layers_with_sharded_weights(part, parallel_.zero_parameters);
  for (int layer = 0; layer < std::ssize(part.layers); ++layer) {
    if (part.layers[layer].kind != LayerKind::Block) continue;
    for (const bool of_experts : {false, true}) {
      const HeldElements held = held_elements(part, {layer}, of_experts);
      HeldElements& largest = largest_block_[of_experts ? 1 : 0];
      largest.weight_bytes = std::max(largest.weight_bytes, held.weight_bytes);
      largest.gradients = std::max(largest.gradients, held.gradients);
    }
  }
}

WorkerMemory MemoryModel::state(const ModelSpec& part, const std::vector<int>& layers,
                                int data_parallel) const {
  const Topology::Offload& offload = parallel_.offload;
  constexpr double bytes = element_bytes;
  const bool casts = part.precision != Topology::Precision::Fp32;
  WorkerMemory memory;
  for (const bool of_experts : {false, true}) {
    if (of_experts && part.experts == 0) continue;
    const HeldElements held = held_elements(part, layers, of_experts);
    const auto kept_from = [&](int zero) {
      return parallel_.zero >= zero ? 1.0 / shards(data_parallel, of_experts) : 1;
    };
    const int64_t sharded = parallel_.zero_parameters < 1
                                ? sharded_bytes(part, layers, sharded_weights_, of_experts)
                                : held.weight_bytes;
    const double readable = kept_from(3) * sharded + (held.weight_bytes - sharded);
    // Without a barrier, layers read a preview of the weights, so even fp32 has separate masters.
    const double masters = kept_from(1) * bytes *
                           (casts      ? held.masters
                            : barrier_ ? 0
                                       : held.trained);
    const double moments = kept_from(1) * bytes * (held.trained * optimizer_slots_ - held.by_muon);
    memory.weights += (1 - offload.parameters) * readable + (1 - offload.optimizer) * masters;
    memory.gradients += kept_from(2) * bytes * held.gradients;
    memory.optimizer += (1 - offload.optimizer) * moments;
    // Muon's step changes the gradient and the momentum, so both are backed up.
    if (!barrier_) memory.optimizer += (kept_from(2) + kept_from(1)) * bytes * held.by_muon;
    memory.offloaded += offload.parameters * readable + offload.optimizer * (masters + moments);
  }
  for (const int layer : layers) {
    // Each fp8 matrix, in both of its layouts. Resharded or quantized ones keep theirs for one
    // product.
    const LayerLoad& load = part.layers[layer].load;
    if (!reshards_weights(data_parallel, sharded_weights_[layer]) && load.dequantized_bytes == 0) {
      memory.weights += 2.0 * load.fp8_weights;
    }
    for (const int index : part.layers[layer].buckets) {
      const BucketSpec& bucket = part.buckets[index];
      // A tied bucket is saved by its first layer, and the workers that have it share that work.
      if (bucket.layers.front() != layer || !bucket.has_master_weights()) continue;
      const int holders = std::max(1, data_parallel / (bucket.of_experts ? parallel_.expert : 1));
      const int sharded = parallel_.zero > 0 ? shards(data_parallel, bucket.of_experts) : 1;
      const double saved =
          bytes * bucket.elements *
          (bucket.trainable ? 1 + optimizer_slots_ - (bucket.uses_muon() ? 1 : 0) : 1) /
          std::min<int64_t>(holders * bucket.sharers.count, int64_t{sharded} * most_savers);
      if (saves_checkpoints_) memory.checkpoint += saved;
      if (takes_snapshots_) memory.snapshots += snapshot_copies * saved;
    }
  }
  if (accelerator_) {
    memory.host = std::exchange(memory.checkpoint, 0) + std::exchange(memory.offloaded, 0);
  }
  return memory;
}

double MemoryModel::saved_bytes(const ModelSpec& part, int layer, bool recomputed,
                                double samples) const {
  const Logits& logits = part.layers[layer].load.logits;
  const int64_t freed =
      chunks_logits_ && logits.saved ? logits.copies * logits.rows * logits.columns : 0;
  return samples * (held_bytes(part, layer, recomputed) - 1.0 * freed * activation_bytes(part));
}

double MemoryModel::queued_bytes(const ModelSpec& part, int layer, double samples) const {
  const LayerSpec& spec = part.layers[layer];
  return chunks_logits_ && spec.kind == LayerKind::Head ? 0 : samples * spec.load.queued_bytes;
}

double MemoryModel::working_bytes(const ModelSpec& part, int layer, double samples) const {
  const LayerLoad& load = part.layers[layer].load;
  if (!accelerator_) return samples * backward_bytes(part, layer) + load.dequantized_bytes;
  double most = saved_bytes(part, layer, false, samples) + samples * load.temporary_bytes +
                load.dequantized_bytes;
  if (chunks_logits_ && load.logits.columns > 0) {
    const auto tokens = static_cast<int64_t>(std::min(samples * load.logits.rows, 1e15));
    most += 1.0 * load.logits.copies * loss_chunk_rows(tokens, load.logits.columns) *
            load.logits.columns * activation_bytes(part);
  }
  return std::max(most, queued_bytes(part, layer, samples)) + cublas_workspace_bytes;
}

double MemoryModel::overhead_bytes(const Layout& frame, int stages, double tensor_bytes) const {
  if (!accelerator_) return 0;
  const bool joined = parallel_.transport != Topology::Transport::Mpi &&
                      (frame.ranks > 1 || frame.pipeline_groups() > 1);
  const int count = joined ? communicators(frame, stages) : 0;
  return context_bytes + communicator_bytes * count + fragmentation * tensor_bytes;
}

double MemoryModel::tensor_room(const Layout& frame, int stages, double device_bytes) const {
  if (!accelerator_) return device_bytes - process_bytes;
  return (device_bytes - overhead_bytes(frame, stages, 0)) / (1 + fragmentation);
}

// Counted in blocks, since ZeRO also gathers a table over the vocabulary in units of that size.
WorkerMemory MemoryModel::in_transit(int data_parallel) const {
  WorkerMemory memory;
  for (const bool of_experts : {false, true}) {
    const HeldElements& block = largest_block_[of_experts ? 1 : 0];
    const int zero = shards(data_parallel, of_experts) > 1 ? parallel_.zero : 0;
    const double weight_blocks =
        reshards_weights(data_parallel, parallel_.zero_parameters > 0, of_experts)
            ? 1 + parallel_.prefetch.value_or(1)
            : std::min(zero, 1);
    // One more for the shards that arrive.
    const double gradient_blocks = zero >= 2 ? 1 + gradient_buffers(shards(data_parallel)) : zero;
    memory.weights += weight_blocks * block.weight_bytes;
    memory.gradients += gradient_blocks * block.gradients * element_bytes;
  }
  return memory;
}

WorkerMemory MemoryModel::worker(const ModelSpec& part, const Layout& layout,
                                 const std::vector<PieceLayers>& pieces, int stage) const {
  std::vector<int> layers;
  const WorkerMemory transient = in_transit(layout.data_parallel());
  const double head_room = accelerator_ ? transient.gradients : 0;
  // Microbatches differ by one sample at most.
  const int64_t all_samples = (batch_size_ + layout.replicas - 1) / layout.replicas;
  const int64_t fewest = all_samples / layout.schedule.chunks;
  std::vector<std::array<PieceBytes, 2>> bytes(pieces.size());
  for (size_t piece = 0; piece < pieces.size(); ++piece) {
    if (layout.schedule.stage_of_piece[piece] != stage) continue;
    if (fewest > 0) bytes[piece][0] = piece_bytes(*this, part, pieces[piece], fewest, head_room);
    if (all_samples % layout.schedule.chunks != 0) {
      bytes[piece][1] = piece_bytes(*this, part, pieces[piece], fewest + 1, head_room);
    }
    for (int layer = pieces[piece].first; layer < pieces[piece].end; ++layer) {
      layers.push_back(layer);
    }
  }
  WorkerMemory memory = state(part, layers, layout.data_parallel());
  memory.weights += transient.weights;
  // An overlapped pair has a second block whole.
  if (layout.expert > 1 && !layout.schedule.overlapped.empty() &&
      reshards_weights(layout.data_parallel(), parallel_.zero_parameters > 0)) {
    memory.weights += transient.weights / (1 + parallel_.prefetch.value_or(1));
  }
  memory.gradients += transient.gradients;

  memory.activations = muon_bytes(part, layers);
  const bool ordered = parallel_.collectives == Topology::Collectives::Ordered;
  double held = 0;
  for (const Action& action : layout.schedule.actions[stage]) {
    const int64_t samples =
        split_range(all_samples, action.microbatch, layout.schedule.chunks).count;
    const PieceBytes& piece = bytes[action.piece][samples - fewest];
    const auto pass = [&](double before, double during, double after) {
      memory.activations = std::max(memory.activations, held + during - before);
      held += after - before;
    };
    if (accelerator_ && ordered && action.microbatch == layout.schedule.chunks - 1 &&
        (action.kind == ActionKind::Backward || action.kind == ActionKind::BackwardWeight)) {
      pass(0, arriving_bytes(part, layout, pieces[action.piece]), 0);
    }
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
    for (int group = 0; group < layout.pipeline_groups(); ++group) {
      memory.push_back(by_part[parts_.index_of(group)]);
    }
  }
  return memory;
}

std::vector<double> MemoryModel::ranks(const Layout& layout) const {
  const std::vector<WorkerMemory> memory = workers(layout);
  std::vector<double> bytes(layout.ranks);
  std::map<std::string, double> by_device;  // of one rank
  for (int worker = 0; worker < layout.workers(); ++worker) {
    if (worker % layout.workers_per_rank() == 0) by_device.clear();
    const auto device = layout.devices.empty() ? std::string() : layout.devices[worker];
    double& held = by_device.try_emplace(device, accelerator_ ? 0 : process_bytes).first->second;
    held += memory[worker].total();
    bytes[layout.rank_of(worker)] = std::max(bytes[layout.rank_of(worker)], held);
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
