#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "engine/assignment.hpp"
#include "engine/block_graphs.hpp"
#include "engine/stream_timer.hpp"
#include "program/placement.hpp"
#include "zero/gradient_reducer.hpp"

namespace actorpp {

/// One worker's layers and buckets. It runs their F, B and W.
class Engine {
 public:
  /// What its worker has. All must outlive it.
  struct Resources {
    const Assignment& assignment;
    const Sharding& sharding;
    CommBackend& backend;
    const DataParallelGroups& data_parallel;
    Stream& stream;
    StreamTimer& timer;
    ProgressMonitor& monitor;
    MemoryTracker& tracker;
    RunUntil run_until;
  };

  explicit Engine(const Resources& resources);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  /// Makes the buckets that `placement` adds, with undefined weights. Those that it takes away
  /// stay until `settle`, so that they can be sent.
  void place(std::shared_ptr<const Placement> placement);
  void settle();
  /// Moves every bucket's state to where the sharding, whose offload has changed, now keeps it.
  void apply_offload();
  Buckets& buckets() { return buckets_; }
  ParameterGatherer& gatherer() { return gatherer_; }
  GradientReducer& reducer() { return reducer_; }

  /// This worker's part of a checkpoint: as views, or else copied to the host.
  std::vector<TensorSlice> state(bool copied);
  /// Views of the parameters' `weight_slot`, or between Train and Update their `gradient_slot`, on
  /// any device. Over all workers each element comes once, in as few slices as the layout allows.
  std::vector<TensorSlice> owned(std::string_view slot);

  /// Before a training step's passes. Returns what the user should know of CUDA graphs, if
  /// anything.
  std::string begin_step(int64_t step);
  /// After them. Settle the timer first.
  void end_step();
  /// Likewise, for a step that stopped after some forwards. Nothing of them stays.
  void abandon_step();

  /// Takes `values`, which are activations or their gradients, through the instruction's layers.
  void compute(const Compute& compute, const Context& context, Values& values);
  void compute(const Overlapped& pair, const Context& context, Values& activations,
               Values& gradients);

  /// The next Decode starts a new text.
  void forget_decoding() {
    for (auto& [layer, resident] : layers_) resident.cache = {};
  }
  /// Since the last call. Settle the timer first.
  std::vector<LayerSeconds> take_layer_seconds();

 private:
  struct Resident {
    std::vector<BucketView> views;
    std::unique_ptr<LayerInstance> layer;
    DecodeCache cache;
    LayerSeconds seconds;
  };
  /// What a microbatch has left in a layer.
  struct Saved {
    Values inputs;  // in place of `backward`, if the layer is recomputed
    std::unique_ptr<Backward> backward;
    WeightWork weight_work;
  };

  BucketState& add_bucket(int bucket);
  void detach(int layer);
  void make_instance(int layer, Resident& resident);
  void remake_blocks();
  bool has_fp8_histories() const;
  /// Empty if nothing is.
  std::string obstacle_to_graphs() const;

  void run_layer(int layer, const Compute& compute, const Context& context, Values& values);
  void forward(int layer, const Action& action, Context context, bool recomputes, Values& values);
  /// Returns whether it has ended. If it `pauses`, it stops at each exchange that it starts.
  bool backward(int layer, const Action& action, Context context, Values& gradients,
                bool pauses = false);
  void backward_weight(int layer, const Action& action);
  bool is_block(int layer) const {
    return placement_->model().layers[layer].kind == LayerKind::Block;
  }
  int stage() const { return placement_->layout().stage_of(sharding_.worker()); }

  const Assignment& assignment_;
  const Sharding& sharding_;
  Stream& stream_;
  StreamTimer& timer_;
  ProgressMonitor& monitor_;
  Memory memory_;
  std::shared_ptr<const Placement> placement_;
  std::unique_ptr<GroupOptimizer> optimizer_;
  Buckets buckets_;
  ParameterGatherer gatherer_;
  GradientReducer reducer_;
  std::optional<BlockGraphs> graphs_;
  std::map<int, Resident> layers_;
  std::map<std::pair<int, int>, Saved> saved_;  // by layer and microbatch
  int blocks_to_recompute_ = 0;                 // of the forward that is under way
};

}  // namespace actorpp
