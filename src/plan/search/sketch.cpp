#include "plan/search/sketch.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace actorpp {

Sketch::Sketch(const Topology& topology, const MemoryModel& memory, Layout frame,
               const Extent& extent)
    : part_(&memory.parts().busiest()), frame_(std::move(frame)), extent_(extent) {
  const ModelSpec& part = *part_;
  const double samples = std::ceil(microbatch_samples(topology, extent.replicas, extent.chunks));
  std::vector<int> layers(part.layers.size());
  std::iota(layers.begin(), layers.end(), 0);
  for (const int layer : layers) {
    saved_bytes_ += memory.saved_bytes(part, layer, false, samples);
    if (part.layers[layer].kind != LayerKind::Block) continue;
    recomputed_bytes_ += samples * held_bytes(part, layer, true);
    const double bytes =
        memory.working_bytes(part, layer, samples) - samples * held_bytes(part, layer, true);
    working_bytes_ = working_bytes_ == 0 ? bytes : std::min(working_bytes_, bytes);
  }
  working_bytes_ += memory.in_transit(frame_.data_parallel()).total();
  state_ = memory.state(layers, frame_.data_parallel());
}

bool Sketch::may_fit(double worker_bytes, double host_bytes) const {
  const double stages = extent_.stages;
  const double with_blocks = std::max(1.0, stages - 2);  // the two ends may hold none
  return state_.total() + recomputed_bytes_ + with_blocks * working_bytes_ <=
             stages * worker_bytes &&
         working_bytes_ <= worker_bytes && state_.host <= stages * host_bytes;
}

void Sketch::price(const Costs& costs, double worker_bytes) {
  free_bytes_ = worker_bytes - working_bytes_ - state_.total() / extent_.stages;
  for (int layer = 0; layer < std::ssize(costs.layers); ++layer) {
    const LayerCost fused = costs.paid(layer, {.fused = true});
    forward_ += fused.forward;
    fused_ += fused.compute();
    split_ += costs.paid(layer, {}).compute();
    longest_layer_ = std::max(longest_layer_, fused.compute());
  }
  double reducing = 0;
  double refreshing = 0;
  double trained = 0;
  double orthogonalizing = 0;
  for (const BucketSpec& bucket : part_->buckets) {
    orthogonalizing += muon_exchange(bucket, frame_, costs).seconds;
    reducing += final_reduction(bucket, 1, frame_, costs).seconds;
    refreshing += refresh(*part_, bucket, frame_, costs).seconds;
    if (bucket.trainable)
      trained += static_cast<double>(bucket.elements) / state_shards(frame_, bucket.of_experts);
  }
  if (costs.reduction_overlaps) {
    reducing = std::max(0.0, reducing - (fused_ - forward_));
    refreshing = std::max(0.0, refreshing - forward_);
  }
  const double updating = costs.update_seconds_per_element * trained + orthogonalizing;
  step_end_ = (reducing + refreshing + updating) / extent_.stages;
}

double Sketch::seconds(bool splits_backward, int virtual_stages) const {
  const double stages = extent_.stages;
  const double chunks = extent_.chunks;
  // The mean stage's microbatches in flight: schedules that fill the bubble hold more.
  const bool is_lean = !splits_backward && virtual_stages == 1;
  const double in_flight = std::min(chunks, is_lean ? (stages + 1) / 2 : stages) / stages;
  const double excess = in_flight * saved_bytes_ - free_bytes_;
  const double savable = in_flight * (saved_bytes_ - recomputed_bytes_);
  const double recomputed = savable > 0 ? std::clamp(excess / savable, 0.0, 1.0) : 0;

  const double microbatch = (splits_backward ? split_ : fused_) + recomputed * forward_;
  const double busy = chunks * std::max(microbatch / stages, longest_layer_);
  const double bubble =
      (splits_backward ? forward_ : microbatch) * (stages - 1) / stages / virtual_stages;
  // One microbatch still has to pass through every layer, and back.
  const double passage = splits_backward ? (microbatch + forward_) / 2 : microbatch;
  return std::max(busy + bubble, passage) + step_end_;
}

}  // namespace actorpp
