#include "cost/traffic.hpp"

#include <algorithm>
#include <cmath>

#include "dsl/parallel.hpp"
#include "program/shard_layout.hpp"
#include "spec/parameter_groups.hpp"
#include "spec/precision.hpp"

namespace actorpp {
namespace {

using Mode = Topology::SequenceMode;

/// The fraction of a sharded tensor that the other workers of a group hold.
double others(double members) { return (members - 1) / members; }

/// Of an element of `plain_bytes` in a collective that fp8.communication = "all" covers.
double sent_bytes(const ModelSpec& part, double plain_bytes) {
  return part.fp8.collectives ? 1 + 1.0 / fp8_collective_block : plain_bytes;
}

/// The workers that hold one bucket's values, and their links.
struct Holders {
  Holders(const Layout& frame, const Links& links, bool of_experts)
      : shards(of_experts ? frame.expert_shards() : frame.shards()),
        link(of_experts ? links.expert_data_parallel : links.data_parallel) {}

  int shards;
  const GroupLink& link;
};

void add_cost(CommCost& sum, const CommCost& more) {
  const double seconds = sum.seconds + more.seconds;
  const double weight = seconds > 0 ? more.seconds / seconds : 1;
  sum.add(more);
  for (const auto share :
       {&CommCost::cover, &CommCost::weight_cover, &CommCost::bare, &CommCost::split_bare}) {
    sum.*share = std::lerp(sum.*share, more.*share, weight);
  }
}

void add_cost(AxisCommCost& sum, const AxisCommCost& more) {
  add_cost(sum.forward, more.forward);
  add_cost(sum.backward, more.backward);
}

/// Prices one microbatch's transfers: the collectives that layers declare, ZeRO's and offload's.
class TrafficCounter {
 public:
  TrafficCounter(const Topology& topology, const ModelSpec& part, const Hardware& hardware,
                 const Layout& frame, const Costs& costs)
      : part_(part),
        hardware_(hardware),
        frame_(frame),
        links_(costs.links),
        sharded_(costs.sharded_weights),
        offload_(topology.parallel.offload),
        rows_(costs.samples * static_cast<double>(part.sequences * topology.data.seq_len) /
              frame.context),
        value_bytes_(static_cast<double>(activation_bytes(part))) {}

  LayerTraffic count(int layer) const {
    LayerTraffic traffic;
    const LayerSpec& spec = part_.layers[layer];
    for (const auto& [axis, counted] : {std::pair(Axis::Tensor, TrafficAxis::Tensor),
                                        std::pair(Axis::Context, TrafficAxis::Context),
                                        std::pair(Axis::Expert, TrafficAxis::Expert)}) {
      traffic[counted] = {collectives_cost(spec.load, axis, true),
                          collectives_cost(spec.load, axis, false)};
    }
    if (frame_.zero < 2 && offload_.parameters == 0) return traffic;
    for (const bool of_experts : {false, true}) {
      if (of_experts && spec.moe == nullptr) continue;
      const Holders holders(frame_, links_, of_experts);
      const HeldElements held = held_elements(part_, {layer}, of_experts);
      const int64_t sharded =
          frame_.zero == 3 ? sharded_bytes(part_, {layer}, sharded_, of_experts) : 0;
      const bool reads_again = spec.kind == LayerKind::Block || spec.kind == LayerKind::Head;
      add_cost(traffic[TrafficAxis::Replicas], zero_cost(holders, held, sharded, reads_again));
      add_cost(traffic[TrafficAxis::Offload], upload_cost(holders, held, sharded, reads_again));
    }
    return traffic;
  }

 private:
  /// On the CPU a transfer takes the cores' time, so nothing hides it.
  CommCost cost(const GroupLink& link, double bytes, double rounds, double cover = 0,
                double weight_cover = 0) const {
    if (!hardware_.accelerator) cover = weight_cover = 0;
    return {{bytes, link.seconds(bytes, rounds)}, cover, weight_cover};
  }

  /// If so, even a fused backward runs each layer's W after its B.
  bool has_one_gradient_buffer() const {
    return frame_.zero >= 2 && frame_.shards() > 1 && gradient_buffers(frame_.shards()) == 1;
  }

  CommCost collectives_cost(const LayerLoad& load, Axis axis, bool forward) const {
    const bool tensor = axis == Axis::Tensor;
    const double size = tensor                 ? frame_.tensor
                        : axis == Axis::Expert ? frame_.expert
                                               : frame_.context;
    const Mode mode = axis == Axis::Expert
                          ? Mode::None
                          : (tensor ? dsl::tensor_mode : dsl::context_mode)(frame_.sequence_mode);
    const bool ring = mode == Mode::Ring || mode == Mode::RingAttention;
    long double sum = 0;  // wide, so that the order of the collectives does not round it
    double rounds = 0;
    for (const Collective& each : load.collectives) {
      if (each.axis != axis || (each.phase == ActionKind::Forward) != forward) continue;
      // An all-reduce is a reduce-scatter and an all-gather.
      const double steps = each.kind == Collective::Kind::AllReduce ? 2 : 1;
      const double sent = each.kind == Collective::Kind::RingPass ? size - 1 : others(size);
      const double element = each.in_fp32 ? element_bytes : value_bytes_;
      sum += steps * sent * rows_ * static_cast<double>(each.token_bytes) *
             (sent_bytes(part_, element) / element);
      rounds += steps * (ring ? size - 1 : 1);
    }
    if (rounds == 0) return {};
    const auto bytes = static_cast<double>(sum);
    GroupLink link = tensor ? links_.tensor : axis == Axis::Expert ? links_.expert : links_.context;
    // Only the column-parallel linears, about half of the work, overlap a backward's collectives.
    const double weight_cover = tensor && !forward && !has_one_gradient_buffer() ? 0.5 : 0;
    if (ring) {
      // A hop overlaps one of the `size` parts of a product or of attention, each with a launch.
      const double attention = std::min(1.0, load.attention_flops / load.forward_flops);
      link.latency_seconds += hardware_.layer_overhead_seconds / (tensor ? 4 : 2);
      return cost(link, bytes, rounds, others(size) * (tensor ? 1 - attention : attention),
                  weight_cover);
    }
    const bool regathers = !forward && mode == Mode::SplitGather;
    CommCost result = cost(link, bytes, rounds, regathers ? 0.5 : 0, weight_cover);
    result.bare = regathers ? 1.0 / 3 : 0;
    return result;
  }

  /// `sharded` is in bytes. `reads_again`: the backward needs the weights, as a look-up's does not.
  AxisCommCost zero_cost(const Holders& holders, const HeldElements& held, int64_t sharded,
                         bool reads_again) const {
    const double remote = others(holders.shards);
    const double gathered = remote * sent_bytes(part_, value_bytes_) / value_bytes_ * sharded;
    const double scattered = frame_.zero >= 2 ? remote * element_bytes * held.gradients : 0;
    const double again = reads_again ? gathered : 0;
    const bool one_buffer = has_one_gradient_buffer();
    AxisCommCost result{
        cost(holders.link, gathered, 1, prefetched()),
        cost(holders.link, again + scattered, sharded > 0 ? 2 : 1, 1, one_buffer ? 0 : 1)};
    if (result.backward.bytes == 0) return result;
    if (!hardware_.accelerator) {
      // The cores also zero each gradient and add up its shards, and copy gathered ones into place.
      const double copying = 2.0 * sharded / hardware_.memory_bytes_per_second;
      result.forward.seconds += copying;
      result.backward.seconds +=
          (reads_again ? copying : 0) +
          3.0 * element_bytes * held.gradients / hardware_.memory_bytes_per_second;
    }
    result.backward.bare = (1 - prefetched()) * again / result.backward.bytes;
    result.backward.split_bare =
        result.backward.bare + (one_buffer ? scattered / result.backward.bytes : 0);
    return result;
  }

  AxisCommCost upload_cost(const Holders& holders, const HeldElements& held, int64_t sharded,
                           bool reads_again) const {
    const GroupLink link{hardware_.local_link_latency_seconds,
                         1 / hardware_.offload_bytes_per_second};
    const double bytes =
        offload_.parameters * (held.weight_bytes - others(holders.shards) * sharded);
    return {cost(link, bytes, 1, prefetched()),
            cost(link, reads_again ? bytes : 0, 1, prefetched(), prefetched())};
  }

  double prefetched() const { return frame_.prefetch > 0 ? 1 : 0; }

  const ModelSpec& part_;
  const Hardware& hardware_;
  const Layout& frame_;
  const Links& links_;
  const std::vector<bool>& sharded_;
  Topology::Offload offload_;
  double rows_;
  double value_bytes_;  // of an activation, or of a weight as layers read it
};

/// The offloaded part's gradients go to the host, whose cores update it and send the weights back.
void add_offloaded_update(Costs& costs, const Topology& topology, const ModelSpec& part,
                          const Hardware& hardware) {
  const Topology::Offload& offload = topology.parallel.offload;
  const double on_host =
      hardware.accelerator ? costs.update_seconds_per_element * hardware.memory_bytes_per_second /
                                 (hardware.host_memory_bytes_per_second / hardware.devices_per_node)
                           : costs.update_seconds_per_element;
  // Weights that are apart from their optimizer state cross too: in fp32 both ways, or bf16 once.
  const double weight_bytes = part.precision == Topology::Precision::Fp32 ? 2 * element_bytes : 2;
  const double bytes = offload.optimizer * element_bytes +
                       std::abs(offload.optimizer - offload.parameters) * weight_bytes;
  costs.offload_per_element = {bytes, bytes / hardware.offload_bytes_per_second};
  costs.update_seconds_per_element =
      std::lerp(costs.update_seconds_per_element, on_host, offload.optimizer) +
      costs.offload_per_element.seconds;
}

}  // namespace

Costs with_traffic(Costs costs, const Topology& topology, const ModelSpec& part,
                   const Hardware& hardware, const Extent& extent) {
  const Layout frame = layout_frame(topology.parallel, 1, extent.replicas);
  const double samples = microbatch_samples(topology, extent.replicas, extent.chunks);
  costs.links = links_of(hardware, frame, extent.stages);
  costs.samples = samples;
  costs.sharded_weights = layers_with_sharded_weights(part, frame.zero_parameters);
  const TrafficCounter counter(topology, part, hardware, frame, costs);
  const bool sends = frame.pipeline_groups() > frame.replicas || frame.expert > 1 ||
                     frame.zero >= 2 || topology.parallel.offload.parameters > 0;
  costs.traffic.resize(sends ? part.layers.size() : 0);
  for (int layer = 0; layer < std::ssize(part.layers); ++layer) {
    const auto bytes = static_cast<double>(part.layers[layer].load.sent_bytes);
    costs.layers[layer].transfer = costs.links.stages.seconds(samples * bytes);
    if (!sends) continue;
    // A search prices thousands of layouts, and most blocks of a built-in model are alike.
    const int twin = part.layers[layer].twin;
    const bool repeats = part.architecture && twin < layer &&
                         costs.sharded_weights[twin] == costs.sharded_weights[layer];
    costs.traffic[layer] = repeats ? costs.traffic[twin] : counter.count(layer);
  }
  add_offloaded_update(costs, topology, part, hardware);
  return costs;
}

Costs layout_costs(const Topology& topology, const ModelSpec& part, const Hardware& hardware,
                   const Extent& extent) {
  const double samples = microbatch_samples(topology, extent.replicas, extent.chunks);
  return with_traffic(estimate_costs(topology, part, hardware, samples), topology, part, hardware,
                      extent);
}

Exchange final_reduction(const BucketSpec& bucket, int stages, const Layout& frame,
                         const Costs& costs) {
  if (!bucket.is_reduced()) return {};
  const double bytes = static_cast<double>(bucket.elements) * element_bytes;
  const Holders holders(frame, costs.links, bucket.of_experts);
  const double data_parallel = holders.shards * frame.zero_groups();
  const auto users = static_cast<double>(stages * bucket.sharers.count);
  const GroupLink& link = data_parallel > 1 ? holders.link
                          : stages > 1      ? costs.links.stages
                                            : costs.links.tensor;
  // An all-reduce among all of the bucket's gradient contributors.
  if (frame.zero == 0 || !bucket.trainable) {
    const double sent = 2 * others(users * data_parallel) * bytes;
    return {sent, link.seconds(sent, 2)};
  }
  // From ZeRO 2 on, the data-parallel group has reduce-scattered after every W.
  const double scattered = frame.zero == 1 ? others(holders.shards) * bytes : 0;
  const double shared = 2 * others(users * frame.zero_groups()) * bytes / holders.shards;
  const GroupLink& between = frame.zero_groups() > 1 ? costs.links.replicate : link;
  return {scattered + shared, link.seconds(scattered) + between.seconds(shared, 2)};
}

Exchange refresh(const ModelSpec& part, const BucketSpec& bucket, const Layout& frame,
                 const Costs& costs) {
  if (!bucket.trainable || frame.zero == 0) return {};
  if (frame.zero == 3 && costs.sharded_weights[bucket.layers.front()]) return {};
  const Holders holders(frame, costs.links, bucket.of_experts);
  const double sent = others(holders.shards) * static_cast<double>(bucket.elements) *
                      sent_bytes(part, static_cast<double>(activation_bytes(part)));
  return {sent, holders.link.seconds(sent)};
}

Exchange muon_exchange(const BucketSpec& bucket, const Layout& frame, const Costs& costs) {
  if (!bucket.uses_muon()) return {};
  double flops = 0;
  for (const ParameterSpec& parameter : bucket.parameters) {
    const std::vector<int64_t>& whole = parameter.whole_shape();
    const auto [narrow, wide] =
        std::minmax<double>({1.0 * whole.back(), 1.0 * whole[whole.size() - 2]});
    const double matrices = whole.size() == 3 ? parameter.shape.front() : 1;
    flops += matrices * newton_schulz_steps * 2 * narrow * narrow * (2 * wide + narrow);
  }
  const Holders holders(frame, costs.links, bucket.of_experts);
  const double bytes = 2.0 * bucket.elements;  // in bf16
  // Without ZeRO each has the whole update already, and needs the whole result.
  const double to_replicas =
      others(holders.shards) * (frame.zero > 0 ? 2 * bytes / holders.shards : bytes);
  const double to_tensor = others(frame.tensor) * 2 * bytes / holders.shards;
  return {to_replicas + to_tensor,
          holders.link.seconds(to_replicas) + costs.links.tensor.seconds(to_tensor) +
              costs.muon_seconds_per_flop * flops / (holders.shards * frame.tensor)};
}

}  // namespace actorpp
