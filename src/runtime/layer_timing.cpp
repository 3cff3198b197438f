#include "runtime/layer_timing.hpp"

#include <ATen/Parallel.h>
#include <ATen/ops/scalar_tensor.h>

#include <algorithm>
#include <cmath>
#include <future>
#include <latch>
#include <map>
#include <ranges>
#include <utility>

#include "base/value_names.hpp"
#include "comm/fake_group.hpp"
#include "comm/transport.hpp"
#include "cost/measured_costs.hpp"
#include "cost/memory.hpp"
#include "data/batches.hpp"
#include "engine/feed.hpp"
#include "engine/loading.hpp"
#include "ops/ops.hpp"
#include "zero/bucket_state.hpp"

namespace actorpp {
namespace {

constexpr double timing_seconds = 3;
constexpr double disturbed_factor = 1.25;
constexpr size_t least_rounds = 3;
constexpr double most_round_seconds = 10;        // estimated, with one sample
constexpr double ample_round_seconds = 1;        // larger microbatches are scaled from this size
constexpr int64_t cache_filling_elements = 4e6;  // with their gradients, more than a cache holds

/// Every distinct layer, and enough identical ones that the weights overflow the caches.
std::vector<int> layers_to_time(const ModelSpec& model) {
  std::vector<int> layers;
  int64_t block_elements = 0;
  for (int layer = 0; layer < std::ssize(model.layers); ++layer) {
    const bool enough = block_elements >= cache_filling_elements || layers.size() > 8;
    if (model.layers[layer].twin != layer && enough) continue;
    layers.push_back(layer);
    if (model.layers[layer].kind != LayerKind::Block) continue;
    block_elements += held_elements(model, {layer}).weights;
  }
  return layers;
}

/// A short model of some layers, which it runs as a worker would.
class Rehearsal {
 public:
  Rehearsal(const Assignment& assignment, const ModelSpec& model, const std::vector<int>& layers,
            bool split_backward)
      : model_(model),
        held_(held_elements(model, layers)),
        split_backward_(split_backward),
        optimizer_(make_optimizer(assignment.topology.optimizer, {})) {
    const auto weights = starting_weights(model, {}, assignment.topology.train.seed);
    for (const int layer : layers) {
      std::vector<BucketView> views;
      for (const int index : model.layers[layer].buckets) {
        const auto [bucket, added] =
            buckets_.try_emplace(index, model.buckets[index], assignment.topology.train.precision,
                                 optimizer_.get(), Memory{at::kCPU});
        if (added) bucket->second.load([&](const auto& slice) { load_slice(*weights, slice); });
        views.push_back(bucket->second.view(layer));
        if (views.back().gradient.defined()) gradients_.push_back(views.back().gradient);
      }
      parts_.push_back({layer, make_layer(model, layer, views)});
    }
  }

  /// One microbatch and one update. Each twin's cost is the mean of those that ran.
  Costs round(const Values& microbatch, const Context& context, Costs costs) {
    std::map<int, std::vector<LayerCost>> by_twin;
    pass(microbatch, context);
    for (const Part& part : parts_) by_twin[model_.layers[part.index].twin].push_back(part.cost);
    for (size_t layer = 0; layer < model_.layers.size(); ++layer) {
      const std::vector<LayerCost>& twins = by_twin.at(model_.layers[layer].twin);
      LayerCost& mean = costs.layers[layer] = {.transfer = costs.layers[layer].transfer};
      for (const LayerCost& twin : twins) {
        mean.forward += twin.forward / twins.size();
        mean.backward_input += twin.backward_input / twins.size();
        mean.backward_weight += twin.backward_weight / twins.size();
      }
    }
    for (const at::Tensor& gradient : gradients_) ops::sum_of_squares(gradient);
    costs.norm_seconds_per_element = lap() / std::max<int64_t>(1, held_.gradients);
    ++updates_;
    for (auto& [index, bucket] : buckets_) bucket.update({.update = updates_, .lr = 1e-6});
    costs.update_seconds_per_element = lap() / std::max<int64_t>(1, held_.trained);
    return costs;
  }

 private:
  struct Part {
    int index = 0;
    std::unique_ptr<LayerInstance> layer;
    std::unique_ptr<Backward> backward;
    WeightWork weight_work;
    LayerCost cost;
  };

  double lap() {
    const double start = std::exchange(lap_start_, steady_seconds());
    return lap_start_ - start;
  }

  void pass(Values values, const Context& context) {
    lap();
    for (Part& part : parts_) {
      ForwardResult result = part.layer->forward(values, context);
      part.backward = std::move(result.backward);
      values = std::move(result.outputs);
      part.cost.forward = lap();
    }
    values = {};
    for (Part& part : parts_ | std::views::reverse) {
      if (const auto backward = std::move(part.backward)) {
        values = backward->run(values, split_backward_ ? &part.weight_work : nullptr);
      }
      part.cost.backward_input = lap();
    }
    for (Part& part : parts_ | std::views::reverse) {
      for (auto& work : std::exchange(part.weight_work, {})) std::exchange(work, nullptr)();
      part.cost.backward_weight = lap();
    }
  }

  const ModelSpec& model_;
  HeldElements held_;
  bool split_backward_;
  std::unique_ptr<GroupOptimizer> optimizer_;
  Buckets buckets_;
  std::vector<at::Tensor> gradients_;
  std::vector<Part> parts_;
  int64_t updates_ = 0;
  double lap_start_ = 0;
};

/// Random samples, of which the worker gets its own rows. The layout has one replica and one chunk.
Values random_microbatch(Topology topology, const Placement& placement, int worker,
                         int64_t samples) {
  topology.data.random = true;
  const ModelSpec& model = placement.model();
  const auto batches = std::make_shared<const Batches>(
      topology, DataUse::Train, model, prepare_data(topology, DataUse::Train, model, {}, {}));
  const Assignment assignment{.eval_data = batches};
  Values values = Feed(assignment, placement, worker, protocol::Evaluate{0, samples}).microbatch(0);
  const double scored = std::max<int64_t>(1, batches->scored_tokens({0, samples}));
  values.set(value_names::loss_scale, at::scalar_tensor(1 / scored, at::kDouble));
  values.set(value_names::step_sequences, at::scalar_tensor(samples, at::kLong));
  return values;
}

/// Workers that exchange tensors in every layer go through each at the pace of the slowest.
void keep_slower_layers(std::vector<Costs>& rounds, const std::vector<Costs>& others) {
  rounds.resize(std::min(rounds.size(), others.size()));
  for (auto other = others.begin(); Costs& round : rounds) {
    std::ranges::transform(round.layers, other++->layers, round.layers.begin(),
                           [](const LayerCost& a, const LayerCost& b) {
                             return LayerCost{std::max(a.forward, b.forward),
                                              std::max(a.backward_input, b.backward_input),
                                              std::max(a.backward_weight, b.backward_weight),
                                              a.transfer};
                           });
  }
}

double total_seconds(const Costs& costs, const std::vector<int>& layers) {
  double seconds = 0;
  for (const int layer : layers) seconds += costs.layers[layer].compute();
  return seconds;
}

}  // namespace

std::optional<Costs> time_layers(Topology topology, const ModelSpec& model, Layout layout,
                                 int workers) {
  const bool meet_in_layers = layout.tensor * layout.context * layout.expert > 1 ||
                              (layout.zero >= 2 && layout.shards() > 1);
  // ZeRO and offload only add transfers, which are estimated and not timed.
  topology.parallel.zero = layout.zero = 0;
  topology.parallel.offload = {};
  topology.parallel.zero_group = layout.zero_group = std::nullopt;
  topology.parallel.expert = layout.expert = 1;  // a worker's experts get as many rows in all
  const MemoryModel memory(topology, model, true);
  const ModelSpec& part = memory.parts().busiest();
  const std::vector<int> layers = layers_to_time(part);
  const double sample_seconds =
      total_seconds(estimate_costs(topology, part, {}, 1), layers) / at::get_num_threads();
  const double wanted_samples =
      microbatch_samples(topology, layout.replicas, layout.schedule.chunks);
  const double samples = std::ceil(std::min(wanted_samples, ample_round_seconds / sample_seconds));
  double bytes = memory.state(layers, 1).total();
  for (const int layer : layers) bytes += samples * backward_bytes(part, layer);
  const double room = host_memory_bytes() / 2.0 / bytes;  // for so many workers
  if (room < 1 || sample_seconds > most_round_seconds) return std::nullopt;
  workers = static_cast<int>(std::min<double>(workers, room));

  const Assignment assignment{.topology = topology};
  const Costs estimate = estimate_costs(topology, part, {}, samples);
  const bool split_backward = !fuses_backward(layout.schedule);
  layout.replicas = layout.schedule.chunks = 1;
  const Placement placement(model, layout);
  const int busiest = part.tensor_index;
  const Values microbatch = random_microbatch(topology, placement, busiest, std::llround(samples));
  FakeProcessGroup tensor_group(busiest, layout.tensor);
  FakeProcessGroup context_group(0, layout.context);
  const Context context{.tensor_group = layout.tensor > 1 ? &tensor_group : nullptr,
                        .context_group = layout.context > 1 ? &context_group : nullptr,
                        .sequence_mode = layout.sequence_mode};

  std::latch ready(workers);
  const auto rehearse = [&] {
    at::init_num_threads();
    std::optional<Rehearsal> rehearsal;
    {
      // Counted down even after an exception, so that the other workers do not wait for ever.
      const std::shared_ptr<void> arrival(nullptr, [&](void*) { ready.count_down(); });
      rehearsal.emplace(assignment, placement.part_of(busiest), layers, split_backward)
          .round(microbatch, context, estimate);
    }
    ready.wait();
    std::vector<Costs> rounds;
    for (const double end = steady_seconds() + timing_seconds;
         rounds.size() < least_rounds || steady_seconds() < end;) {
      rounds.push_back(rehearsal->round(microbatch, context, estimate));
    }
    return rounds;
  };
  std::vector<std::future<std::vector<Costs>>> running(workers);
  for (auto& worker : running) worker = std::async(std::launch::async, rehearse);
  std::vector<Costs> rounds;
  for (auto& worker : running) {
    std::vector<Costs> own = worker.get();
    if (meet_in_layers && !rounds.empty()) {
      keep_slower_layers(rounds, own);
    } else {
      std::ranges::move(own, std::back_inserter(rounds));
    }
  }

  // Drops outliers: rounds far slower than the first quartile were competing for a core.
  const auto seconds = [&](const Costs& costs) { return total_seconds(costs, layers); };
  std::ranges::sort(rounds, {}, seconds);
  const double limit = disturbed_factor * seconds(rounds[rounds.size() / 4]);
  std::erase_if(rounds, [&](const Costs& costs) { return seconds(costs) > limit; });
  return resized(mean_costs(rounds), topology, part, samples, wanted_samples);
}

}  // namespace actorpp
