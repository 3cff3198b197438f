#include "cost/costs.hpp"

#include <algorithm>
#include <set>
#include <utility>

#include "base/range.hpp"
#include "spec/precision.hpp"

namespace actorpp {
namespace {

/// Between the products, each saved activation is written and read about once more.
constexpr double activation_passes = 1;

LayerCost estimate_layer(const ModelSpec& model, int index, const Hardware& hardware,
                         double samples) {
  const LayerSpec& layer = model.layers[index];
  const LayerLoad& load = layer.load;
  // A product streams its weights once a microbatch, which is what makes small microbatches slow.
  // A lookup touches only its rows.
  const bool is_lookup = layer.kind == LayerKind::Embedding || layer.kind == LayerKind::Bridge;
  const HeldElements held = is_lookup ? HeldElements{} : held_elements(model, {index});
  const double rate = model.precision == Topology::Precision::Fp32 ? hardware.flops_per_second
                                                                   : hardware.bf16_flops_per_second;
  const auto seconds = [&](double flops, double sample_bytes, int64_t streamed_bytes) {
    const double bytes = samples * sample_bytes + streamed_bytes;
    // A pass that costs less than the fp8 products does not run them: their weights are frozen.
    const double fp8_flops = flops >= load.fp8_flops ? load.fp8_flops : 0;
    const double fp8_seconds = fp8_flops > 0 ? fp8_flops / hardware.fp8_flops_per_second : 0;
    return hardware.layer_overhead_seconds + samples * (flops - fp8_flops) / rate +
           samples * fp8_seconds + bytes / hardware.memory_bytes_per_second;
  };
  // Quantized weights are read, and their copy is written and read.
  const int64_t read_bytes = held.weights * activation_bytes(model);
  const int64_t weight_bytes = read_bytes - load.fp8_weights +
                               (load.dequantized_bytes > 0 ? held.weight_bytes + read_bytes : 0);
  const int64_t gradient_bytes = held.gradients * element_bytes;
  const double touched_bytes = activation_passes * (load.saved_bytes + load.output_bytes);
  return {.forward = seconds(load.forward_flops, touched_bytes, weight_bytes),
          .backward_input = seconds(load.backward_input_flops, touched_bytes, weight_bytes),
          .backward_weight =
              held.gradients > 0 ? seconds(load.backward_weight_flops, 0, gradient_bytes) : 0,
          .transfer = hardware.link_latency_seconds +
                      samples * load.sent_bytes / hardware.link_bytes_per_second};
}

}  // namespace

LayerCost Costs::paid(int layer, BackwardKind kind, ByAxis<Exchange>* exposed) const {
  const LayerCost& own = layers[layer];
  const double again = kind.recomputed ? own.forward : 0;
  LayerCost cost = own;
  cost.backward_input += again;
  if (traffic.empty()) return cost;
  for (const TrafficAxis axis : all_axes) {
    const auto& [forward, backward] = traffic[layer][axis];
    // Tensor, context and expert collectives are part of the forward, so recomputing repeats
    // them. ZeRO's and offload's transfers overlap any compute.
    const bool in_layer =
        axis == TrafficAxis::Tensor || axis == TrafficAxis::Context || axis == TrafficAxis::Expert;
    const double hidden =
        backward.cover * (own.backward_input + (in_layer ? 0 : again)) +
        (kind.fused || !in_layer ? backward.weight_cover * own.backward_weight : 0);
    const Exchange first{forward.bytes,
                         std::max(0.0, forward.seconds - forward.cover * own.forward)};
    const double bare = std::max(backward.bare, kind.fused ? 0 : backward.split_bare);
    Exchange second{backward.bytes, std::max(bare * backward.seconds, backward.seconds - hidden)};
    if (in_layer && kind.recomputed) second.add(first);
    cost.forward += first.seconds;
    cost.backward_input += second.seconds;
    if (exposed == nullptr) continue;
    (*exposed)[axis].add(first);
    (*exposed)[axis].add(second);
  }
  return cost;
}

int optimizer_copies(const Topology::Optimizer& optimizer, const BucketSpec& bucket) {
  if (optimizer.algorithm == Topology::Algorithm::Sgd) return optimizer.momentum != 0 ? 1 : 0;
  return bucket.uses_muon() ? 1 : 2;
}

bool fuses_backward(const Schedule& schedule) {
  return !schedule.actions.empty() && !schedule.actions.front().empty() &&
         schedule.actions.front().back().kind == ActionKind::Backward;
}

int64_t replica_samples(const Topology& topology, int replicas) {
  return (topology.train.batch_size + replicas - 1) / replicas;
}

int64_t chunks_of_size(const Topology& topology, int replicas) {
  const int64_t size = topology.pipeline.microbatch_size.value();
  return (replica_samples(topology, replicas) + size - 1) / size;
}

double microbatch_samples(const Topology& topology, int replicas, int chunks) {
  return std::max(1.0, static_cast<double>(replica_samples(topology, replicas)) / chunks);
}

std::vector<double> microbatch_sizes(const Layout& layout, const Costs& costs) {
  const int64_t samples = (costs.batch_size + layout.replicas - 1) / layout.replicas;
  const int chunks = layout.schedule.chunks;
  if (samples % chunks == 0) return {};
  const double mean = std::max(1.0, static_cast<double>(samples) / chunks);
  std::vector<double> sizes(chunks);
  for (int microbatch = 0; microbatch < chunks; ++microbatch) {
    sizes[microbatch] = static_cast<double>(split_range(samples, microbatch, chunks).count) / mean;
  }
  return sizes;
}

Costs estimate_costs(const Topology& topology, const ModelSpec& model, const Hardware& hardware,
                     double samples) {
  if (model.precision == Topology::Precision::Fp8 && hardware.fp8_flops_per_second == 0) {
    topology.refuse("train.precision", hardware.name + R"( has no fp8; use "bf16")");
  }
  // The optimizer reads and writes the weight, the gradient and each state tensor.
  const double optimizer_passes = 2 * (2 + optimizer_copies(topology.optimizer));
  // Casting reads the master weights and writes half as much.
  const double cast_passes = model.precision == Topology::Precision::Fp32 ? 0 : 1.5;
  const double pass_seconds = element_bytes / hardware.memory_bytes_per_second;
  const GroupLink link{hardware.link_latency_seconds, 1 / hardware.link_bytes_per_second};
  Costs costs{.update_seconds_per_element = (optimizer_passes + cast_passes) * pass_seconds,
              .norm_seconds_per_element = pass_seconds,
              .links = {link, link, link, link, link, link, link},
              .samples = samples,
              .reduction_overlaps = hardware.accelerator,
              .batch_size = topology.train.batch_size};
  costs.muon_seconds_per_flop = 1 / hardware.bf16_flops_per_second;
  for (int layer = 0; layer < std::ssize(model.layers); ++layer) {
    costs.layers.push_back(estimate_layer(model, layer, hardware, samples));
  }
  if (hardware.accelerator && chunks_logits(topology.parallel) &&
      model.layers.back().load.logits.columns > 0) {
    LayerCost& head = costs.layers.back();
    const double left = std::min(hardware.layer_overhead_seconds, head.backward_input);
    head.forward += std::exchange(head.backward_input, left) - left;
    head.forward += std::exchange(head.backward_weight, 0);
  }
  return costs;
}

Costs resized(Costs costs, const Topology& topology, const ModelSpec& model, double from_samples,
              double to_samples) {
  const Costs from = estimate_costs(topology, model, {}, from_samples);
  const Costs to = estimate_costs(topology, model, {}, to_samples);
  for (size_t layer = 0; layer < costs.layers.size(); ++layer) {
    for (const auto part : {&LayerCost::forward, &LayerCost::backward_input,
                            &LayerCost::backward_weight, &LayerCost::transfer}) {
      if (from.layers[layer].*part == 0) continue;
      costs.layers[layer].*part *= to.layers[layer].*part / from.layers[layer].*part;
    }
  }
  return costs;
}

std::vector<PieceLayers> piece_layers(const ModelSpec& model, const Layout& layout) {
  const std::vector<int> bounds = model.piece_bounds(layout.blocks);
  std::vector<PieceLayers> pieces;
  for (size_t piece = 0; piece < layout.blocks.size(); ++piece) {
    int end = bounds[piece];
    for (int left = layout.recompute[piece]; left > 0 && end < bounds[piece + 1]; ++end) {
      if (model.layers[end].kind == LayerKind::Block) --left;
    }
    pieces.push_back({.first = bounds[piece], .end = bounds[piece + 1], .recompute_end = end});
  }
  return pieces;
}

double held_bytes(const ModelSpec& model, int layer, bool recomputed) {
  return recomputed ? model.layers[layer - 1].load.output_bytes
                    : model.layers[layer].load.saved_bytes;
}

bool chunks_logits(const Topology::Parallel& parallel) {
  return parallel.zero < 2 && parallel.offload.parameters == 0;
}

double backward_bytes(const ModelSpec& model, int layer) {
  // What a layer queues is half inputs that it had saved, and half the gradients that it makes.
  const LayerLoad& load = model.layers[layer].load;
  return load.saved_bytes + load.queued_bytes / 2.0;
}

std::vector<std::vector<int>> stage_layers(const ModelSpec& model, const Layout& layout) {
  const std::vector<int> bounds = model.piece_bounds(layout.blocks);
  std::vector<std::vector<int>> layers(layout.stages());
  for (int piece = 0; piece < layout.schedule.pieces(); ++piece) {
    for (int layer = bounds[piece]; layer < bounds[piece + 1]; ++layer) {
      layers[layout.schedule.stage_of_piece[piece]].push_back(layer);
    }
  }
  return layers;
}

int64_t sharded_bytes(const ModelSpec& model, const std::vector<int>& layers,
                      const std::vector<bool>& sharded, bool of_experts) {
  int64_t bytes = 0;
  std::set<int> shared;
  for (const int layer : layers) {
    for (const int index : model.layers[layer].buckets) {
      const BucketSpec& bucket = model.buckets[index];
      if (bucket.of_experts != of_experts) continue;
      if (bucket.is_statistics() || !sharded[bucket.layers.front()]) continue;
      if (bucket.layers.size() == 1 || shared.insert(index).second) {
        bytes += bucket.stored_elements() * stored_element_bytes(model, bucket);
      }
    }
  }
  return bytes;
}

double updated_elements(const ModelSpec& model, const std::vector<int>& layers,
                        const Layout& frame) {
  double elements = 0;
  for (const bool of_experts : {false, true}) {
    elements += static_cast<double>(held_elements(model, layers, of_experts).trained) /
                state_shards(frame, of_experts);
  }
  return elements;
}

HeldElements held_elements(const ModelSpec& model, const std::vector<int>& layers,
                           std::optional<bool> of_experts) {
  HeldElements held;
  std::set<int> shared;
  for (const int layer : layers) {
    for (const int index : model.layers[layer].buckets) {
      const BucketSpec& bucket = model.buckets[index];
      if (bucket.is_statistics() || bucket.of_experts != of_experts.value_or(bucket.of_experts))
        continue;
      if (bucket.trainable) held.gradients += bucket.elements;
      if (bucket.layers.size() > 1 && !shared.insert(index).second) continue;
      held.weights += bucket.elements;
      held.weight_bytes += bucket.stored_elements() * stored_element_bytes(model, bucket);
      if (bucket.has_master_weights()) held.masters += bucket.elements;
      if (bucket.uses_muon()) held.by_muon += bucket.elements;
      if (bucket.trainable) held.trained += bucket.elements;
    }
  }
  return held;
}

}  // namespace actorpp
