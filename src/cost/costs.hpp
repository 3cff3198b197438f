#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <vector>

#include "actorpp/topology.hpp"
#include "cost/hardware.hpp"
#include "cost/links.hpp"
#include "mesh/layout.hpp"
#include "spec/model_spec.hpp"

namespace actorpp {

inline constexpr int64_t element_bytes = 4;  // of master weights, gradients and optimizer state

/// One microbatch's seconds in a layer. A fused backward costs B + W.
struct LayerCost {
  double forward = 0;
  double backward_input = 0;
  double backward_weight = 0;
  double transfer = 0;  // its output to another stage, or the gradient back

  double compute() const { return forward + backward_input + backward_weight; }
};

/// What traffic is counted by. Replicas includes ZeRO's, over the whole data-parallel group.
enum class TrafficAxis { Pipeline, Tensor, Context, Expert, Replicas, Offload };
inline constexpr std::array all_axes = {TrafficAxis::Pipeline, TrafficAxis::Tensor,
                                        TrafficAxis::Context,  TrafficAxis::Expert,
                                        TrafficAxis::Replicas, TrafficAxis::Offload};

template <class T>
struct ByAxis {
  std::array<T, all_axes.size()> values{};

  T& operator[](TrafficAxis axis) { return values[static_cast<size_t>(axis)]; }
  const T& operator[](TrafficAxis axis) const { return values[static_cast<size_t>(axis)]; }
};

/// What one worker sends, and the time that takes.
struct Exchange {
  double bytes = 0;
  double seconds = 0;

  void add(const Exchange& other, double times = 1) {
    bytes += times * other.bytes;
    seconds += times * other.seconds;
  }
};

/// An exchange within a layer's forward or backward, and the compute that it overlaps.
struct CommCost : Exchange {
  double cover = 0;         // the fraction of F, or of B, that overlaps it
  double weight_cover = 0;  // likewise of W
  double bare = 0;          // the fraction of its seconds that nothing overlaps
  double split_bare = 0;    // the same, under a schedule that splits the backward
};

struct AxisCommCost {
  CommCost forward;
  CommCost backward;
};

using LayerTraffic = ByAxis<AxisCommCost>;

/// How a layer's backward runs.
struct BackwardKind {
  bool recomputed = false;
  bool fused = false;
};

/// The estimated or measured inputs of a step's predicted time.
struct Costs {
  std::vector<LayerCost> layers;
  double update_seconds_per_element = 0;  // the optimizer
  double norm_seconds_per_element = 0;
  Links links;
  std::vector<LayerTraffic> traffic;  // by layer; empty: none, or it is in the measured times
  std::vector<bool> sharded_weights;  // by layer, under ZeRO 3
  Exchange offload_per_element;       // its seconds are among the update's
  double samples = 1;                 // of a microbatch
  bool reduction_overlaps = false;    // the replicas' reduction takes no time from compute
  std::vector<double> slowdown;       // by stage; empty: all alike
  double concurrent_workers = std::numeric_limits<double>::infinity();  // that the cores can serve
  int64_t batch_size = 0;  // says which microbatches are uneven or empty; 0: none are
  double muon_seconds_per_flop = 0;

  double slowdown_of(int stage) const { return slowdown.empty() ? 1 : slowdown[stage]; }

  /// A layer's cost with its waits for traffic. Recomputing counts as B. `exposed` gains each
  /// axis's bytes, and the seconds that no compute hides.
  LayerCost paid(int layer, BackwardKind kind, ByAxis<Exchange>* exposed = nullptr) const;
};

/// The state tensors that the optimizer keeps for each element of a trained bucket.
int optimizer_copies(const Topology::Optimizer& optimizer, const BucketSpec& bucket = {});

/// Whether B and W run as one action. False for a schedule with no actions as yet.
bool fuses_backward(const Schedule& schedule);

/// How many workers divide the optimizer's state and work.
inline int state_shards(const Layout& layout, bool of_experts) {
  return layout.zero == 0 ? 1 : of_experts ? layout.expert_shards() : layout.shards();
}

/// The samples of the replica that gets most.
int64_t replica_samples(const Topology& topology, int replicas);

/// The fewest chunks in which that replica keeps to pipeline.microbatch_size, which is set.
int64_t chunks_of_size(const Topology& topology, int replicas);

/// The samples in that replica's mean microbatch, of those that are not empty.
double microbatch_samples(const Topology& topology, int replicas, int chunks);

/// Each microbatch of that replica as a multiple of the mean one; empty if they are all alike.
std::vector<double> microbatch_sizes(const Layout& layout, const Costs& costs);

/// From each layer's FLOPs and bytes, for microbatches of `samples`. `model` is one worker's part,
/// here and wherever costs are given. See cost/traffic.hpp for what several workers add.
Costs estimate_costs(const Topology& topology, const ModelSpec& model, const Hardware& hardware,
                     double samples);

/// Measured costs for microbatches of another size: each grows as its estimate does.
Costs resized(Costs costs, const Topology& topology, const ModelSpec& model, double from_samples,
              double to_samples);

/// The layers of a piece are [first, end). Its blocks before `recompute_end` are recomputed.
struct PieceLayers {
  int first = 0;
  int end = 0;
  int recompute_end = 0;

  bool recomputes(const ModelSpec& model, int layer) const {
    return layer < recompute_end && model.layers[layer].kind == LayerKind::Block;
  }
};

std::vector<PieceLayers> piece_layers(const ModelSpec& model, const Layout& layout);

/// What one sample leaves in a layer from its forward to its backward.
double held_bytes(const ModelSpec& model, int layer, bool recomputed);
/// Whether a GPU's head computes its logits in chunks, each with its backward, within its forward.
bool chunks_logits(const Topology::Parallel& parallel);

/// The most that one sample takes in a layer while its backward runs.
double backward_bytes(const ModelSpec& model, int layer);

/// The layers of each stage, ascending.
std::vector<std::vector<int>> stage_layers(const ModelSpec& model, const Layout& layout);

/// What one worker holds for some layers. Layers that share a bucket share its weights, but each
/// has its own gradient.
struct HeldElements {
  int64_t weights = 0;
  int64_t trained = 0;
  int64_t gradients = 0;
  int64_t masters = 0;       // that have fp32 values, whatever the precision
  int64_t by_muon = 0;       // of the trained ones
  int64_t weight_bytes = 0;  // as layers read them
};

/// With `of_experts`, only the experts' buckets, or only the others.
HeldElements held_elements(const ModelSpec& model, const std::vector<int>& layers,
                           std::optional<bool> of_experts = std::nullopt);
/// Those that one worker's optimizer updates.
double updated_elements(const ModelSpec& model, const std::vector<int>& layers,
                        const Layout& frame);

/// The bytes of its weights that ZeRO 3 shards. `sharded` is from `layers_with_sharded_weights`.
int64_t sharded_bytes(const ModelSpec& model, const std::vector<int>& layers,
                      const std::vector<bool>& sharded, bool of_experts);

}  // namespace actorpp
