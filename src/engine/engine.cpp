#include "engine/engine.hpp"

#include <algorithm>

namespace actorpp {
namespace {

// What the graphs' pool may take beyond the eager step's tensors: its fragmentation, and then its
// partly used segments, cuBLAS's workspace and the graphs themselves. Both are estimates.
constexpr double pool_margin = 1.25;
constexpr double pool_overhead_bytes = 256 << 20;

}  // namespace

Engine::Engine(const Resources& resources)
    : assignment_(resources.assignment),
      sharding_(resources.sharding),
      stream_(resources.stream),
      timer_(resources.timer),
      monitor_(resources.monitor),
      memory_{stream_.device(), &resources.tracker},
      gatherer_(buckets_, resources.data_parallel, stream_, memory_, resources.run_until),
      reducer_(buckets_, sharding_, resources.backend, resources.data_parallel, memory_,
               resources.run_until) {
  if (assignment_.cuda_graphs) graphs_.emplace(device_of(memory_.device).make_graph_pool(stream_));
}

void Engine::place(std::shared_ptr<const Placement> placement) {
  placement_ = std::move(placement);
  if (graphs_) graphs_->clear();
  reducer_.place(*placement_);
  const Topology& topology = assignment_.topology;
  if (assignment_.training && !optimizer_) {
    optimizer_ = make_optimizer(topology.optimizer, assignment_.optimizer);
  }
  for (const int bucket : placement_->buckets_of(stage())) add_bucket(bucket);
}

void Engine::settle() {
  const ModelSpec& model = placement_->part_of(sharding_.worker());
  std::erase_if(layers_, [&](const auto& entry) {
    const int layer = entry.first;
    if (placement_->stage_of_layer(layer) == stage()) return false;
    detach(layer);
    return true;
  });
  std::erase_if(buckets_,
                [&](const auto& entry) { return !placement_->holds(stage(), entry.first); });

  for (int layer = 0; layer < std::ssize(model.layers); ++layer) {
    if (placement_->stage_of_layer(layer) != stage() || layers_.contains(layer)) continue;
    Resident& resident = layers_[layer] = {.seconds = {layer}};
    for (const int bucket : model.layers[layer].buckets) {
      BucketView& view = resident.views.emplace_back(buckets_.at(bucket).view(layer));
      gatherer_.attach(layer, bucket, view);
      reducer_.attach(layer, bucket, view);
    }
    make_instance(layer, resident);
  }
}

// The gradients go first, which leaves room for one bucket to be held twice.
void Engine::apply_offload() {
  for (const auto& [layer, resident] : layers_) detach(layer);
  layers_.clear();
  if (graphs_) graphs_->clear();
  for (const int index : placement_->buckets_of(stage())) {
    const auto before = buckets_.extract(index);
    add_bucket(index).copy_from(before.mapped());
  }
  settle();
}

void Engine::detach(int layer) {
  for (const int bucket : placement_->part_of(sharding_.worker()).layers[layer].buckets) {
    buckets_.at(bucket).forget(layer);
    gatherer_.detach(layer, bucket);
    reducer_.detach(layer, bucket);
  }
}

BucketState& Engine::add_bucket(int bucket) {
  return buckets_
      .try_emplace(bucket, placement_->part_of(sharding_.worker()).buckets[bucket],
                   assignment_.topology.train.precision, optimizer_.get(), memory_,
                   sharding_.of(bucket), /*previews=*/!placement_->layout().barrier)
      .first->second;
}

void Engine::make_instance(int layer, Resident& resident) {
  const ModelSpec& model = placement_->part_of(sharding_.worker());
  resident.layer = assignment_.layer_factory(model, layer, resident.views);
}

std::string Engine::begin_step(int64_t step) {
  if (!graphs_ || !graphs_->steady()) return {};
  if (const std::string obstacle = obstacle_to_graphs(); !obstacle.empty()) {
    graphs_->postpone();
    return "CUDA graphs are not used, as " + obstacle;
  }
  remake_blocks();
  graphs_->capture_step();
  return "blocks replay as CUDA graphs from step " + std::to_string(step);
}

void Engine::end_step() {
  if (!graphs_) return;
  if (graphs_->capturing()) remake_blocks();
  graphs_->end_step();
  // Such a step launches other kernels than later ones do, so it does not count as steady.
  if (!has_fp8_histories()) graphs_->clear();
}

void Engine::abandon_step() {
  saved_.clear();
  if (graphs_) graphs_->end_step();
  if (graphs_) graphs_->clear();
  for (auto& [layer, resident] : layers_) make_instance(layer, resident);
}

// Blocks keep tensors such as rotary angles and fp8 weights. New ones are captured, so the graphs
// compute all of those, and no eager pass ever shares one with a graph.
void Engine::remake_blocks() {
  for (auto& [layer, resident] : layers_) {
    if (is_block(layer)) make_instance(layer, resident);
  }
}

bool Engine::has_fp8_histories() const {
  const auto is_ready = [](const BucketView& view) { return *view.revision > 0; };
  return std::ranges::all_of(layers_, [&](const auto& entry) {
    return !is_block(entry.first) || std::ranges::all_of(entry.second.views, is_ready);
  });
}

std::string Engine::obstacle_to_graphs() const {
  const ModelSpec& model = placement_->model();
  const Layout& layout = placement_->layout();
  if (model.transformers) return "the layers are transformers' own";
  if (!model.architecture) return "the layers are your own modules";
  if (assignment_.topology.output.profile) return "output.profile times each operator";
  if (model.has_dropout) return "dropout's masks change with each step";
  if (layout.tensor > 1 || layout.context > 1 || layout.expert > 1)
    return "the blocks have collectives";
  const auto moves = [](const auto& entry) {
    const ShardLayout& shards = entry.second.layout();
    return shards.reshards_weights() || shards.shards_gradient();
  };
  if (std::ranges::any_of(buckets_, moves)) {
    return "ZeRO or offload moves the weights or their gradients";
  }
  if (!graphs_->has_one_shape_a_block()) return "a step's microbatches differ in shape";
  if (!graphs_->pool().available()) return "LibTorch's caching allocator is turned off";

  // The allocator keeps its cache beside the pool, for steps and evaluations that are eager.
  const Device& device = device_of(memory_.device);
  const HeldBytes held = memory_.tracker->peaks();
  const auto working = static_cast<double>(device.peak_memory_bytes() - held.parameters -
                                           held.gradients - held.optimizer);
  const double share =
      static_cast<double>(assignment_.gpu_bytes) / static_cast<double>(device.memory_bytes());
  const double room =
      std::min(share * static_cast<double>(graphs_->pool().free_bytes()),
               assignment_.tensor_limit_bytes - static_cast<double>(device.peak_memory_bytes()));
  if (pool_margin * working + pool_overhead_bytes > room) {
    return "a GPU has no room for a second copy of a step's activations";
  }
  return {};
}

std::vector<TensorSlice> Engine::state(bool copied) {
  std::vector<TensorSlice> slices;
  for (const auto& [index, bucket] : buckets_) {
    if (const std::optional<SavedShare> share = sharding_.saved_share(*placement_, index)) {
      std::ranges::move(bucket.state(*share, copied), std::back_inserter(slices));
    }
  }
  return slices;
}

std::vector<TensorSlice> Engine::owned(std::string_view slot) {
  std::vector<TensorSlice> slices;
  for (const auto& [index, bucket] : buckets_) {
    if (!sharding_.saved_share(*placement_, index, /*most=*/1)) continue;
    std::ranges::move(bucket.slices(slot), std::back_inserter(slices));
  }
  return slices;
}

void Engine::compute(const Compute& compute, const Context& context, Values& values) {
  const Action& action = compute.action;
  const auto [first, count] = compute.layers;
  const bool forwards = action.kind == ActionKind::Forward;
  if (compute.begins && forwards)
    blocks_to_recompute_ = placement_->layout().recompute[action.piece];
  for (int64_t index = 0; index < count; ++index) {
    const auto layer = static_cast<int>(first + (forwards ? index : count - 1 - index));
    monitor_.enter_layer(layer);
    run_layer(layer, compute, context, values);
    monitor_.launched(stream_.record_event(), ProgressMonitor::State::Running);
  }
  if (graphs_ && compute.ends) graphs_->copy_out(values);
}

// The backward starts, so that the forward's attention hides its first exchange. From then on each
// of the two computes from the other's start of an exchange to its own next one.
void Engine::compute(const Overlapped& pair, const Context& context, Values& activations,
                     Values& gradients) {
  const Action& action = pair.backward.action;
  const auto layer = static_cast<int>(pair.backward.layers.first);
  double& backward_seconds = layers_.at(layer).seconds.backward_input;
  double& forward_seconds = layers_.at(static_cast<int>(pair.forward.layers.first)).seconds.forward;
  bool ended = !saved_.contains({layer, action.microbatch});
  const auto advance = [&](bool within_forward) {
    if (ended) return;
    const StreamTimer::Stamp start = timer_.stamp();
    ended = backward(layer, action, context, gradients, /*pauses=*/true);
    timer_.note(start,
                [&backward_seconds, &forward_seconds, within_forward](double begin, double end) {
                  backward_seconds += end - begin;
                  if (within_forward) forward_seconds -= end - begin;
                });
  };
  advance(false);
  Context overlapping = context;
  overlapping.during_exchange = [&] { advance(true); };
  compute(pair.forward, overlapping, activations);
  while (!ended) advance(false);
}

void Engine::run_layer(int layer, const Compute& compute, const Context& context, Values& values) {
  const Action action{compute.kind(), compute.action.piece, compute.action.microbatch};
  const bool forwards = action.kind == ActionKind::Forward;
  const bool weights = action.kind == ActionKind::BackwardWeight;
  const bool has_work = forwards ? !values.empty()
                                 : saved_.contains({layer, action.microbatch}) ||
                                       (graphs_ && graphs_->replays(layer, action));
  if (!has_work) return;
  const bool recomputes = forwards && is_block(layer) && blocks_to_recompute_-- > 0;
  const auto eager = [&] {
    if (forwards) return forward(layer, action, context, recomputes, values);
    if (weights) return backward_weight(layer, action);
    backward(layer, action, context, values);
  };
  const StreamTimer::Stamp begin = timer_.stamp();
  if (graphs_ && is_block(layer) && context.mode == Mode::Train) {
    graphs_->run(layer, action, values, eager);
  } else {
    if (graphs_) graphs_->copy_out(values);
    eager();
  }
  LayerSeconds& seconds = layers_.at(layer).seconds;
  timer_.add(begin, forwards                   ? seconds.forward
                    : weights && !compute.half ? seconds.backward_weight
                                               : seconds.backward_input);
}

void Engine::forward(int layer, const Action& action, Context context, bool recomputes,
                     Values& values) {
  Resident& resident = layers_.at(layer);
  if (context.mode == Mode::Decode) context.cache = &resident.cache;
  ForwardResult result = resident.layer->forward(values, context);
  if (result.backward) {
    saved_[{layer, action.microbatch}] = recomputes ? Saved{.inputs = std::move(values)}
                                                    : Saved{.backward = std::move(result.backward)};
  }
  values = std::move(result.outputs);
}

bool Engine::backward(int layer, const Action& action, Context context, Values& gradients,
                      bool pauses) {
  const auto found = saved_.find({layer, action.microbatch});
  Saved& saved = found->second;
  const bool fused = action.kind == ActionKind::Backward;
  if (!saved.inputs.empty()) {
    context.recomputing = true;
    saved.backward =
        layers_.at(layer).layer->forward(std::exchange(saved.inputs, {}), context).backward;
  }
  if (saved.backward) {
    WeightWork* deferred = fused ? nullptr : &saved.weight_work;
    std::optional<Values> result = pauses ? saved.backward->run_to_exchange(gradients, deferred)
                                          : saved.backward->run(gradients, deferred);
    if (!result) return false;
    gradients = std::move(*result);
    saved.backward.reset();
  }
  if (fused) saved_.erase(found);
  return true;
}

void Engine::backward_weight(int layer, const Action& action) {
  const auto saved = saved_.extract({layer, action.microbatch});
  for (auto& work : saved.mapped().weight_work) std::exchange(work, nullptr)();
}

std::vector<LayerSeconds> Engine::take_layer_seconds() {
  std::vector<LayerSeconds> seconds;
  seconds.reserve(layers_.size());
  for (auto& [layer, resident] : layers_) {
    seconds.push_back(std::exchange(resident.seconds, {layer}));
  }
  return seconds;
}

}  // namespace actorpp
