#include "plan/step_time.hpp"

#include <algorithm>
#include <map>
#include <set>

namespace actorpp {
namespace {

/// Stretches the time in which more workers compute than the cores can serve.
void share_cores(Timing& timing, int lanes, double concurrent_workers) {
  std::map<double, int> changes;
  for (const auto& spans : timing.spans) {
    for (const Span& span : spans) {
      changes[span.begin] += lanes;
      changes[span.end] -= lanes;
    }
  }
  std::map<double, double> stretched;
  double before = 0;
  double now = 0;
  int active = 0;
  for (const auto& [time, change] : changes) {
    now += (time - before) * std::max(1.0, active / concurrent_workers);
    stretched[time] = now;
    before = time;
    active += change;
  }
  timing.makespan = now;
  timing.span = 0;
  timing.bubble = 1;
  for (size_t stage = 0; stage < timing.spans.size(); ++stage) {
    std::vector<Span>& spans = timing.spans[stage];
    timing.busy[stage] = 0;
    for (Span& span : spans) {
      span = {span.action, stretched.at(span.begin), stretched.at(span.end)};
      timing.busy[stage] += span.end - span.begin;
    }
    timing.span = std::max(timing.span, spans.back().end - spans.front().begin);
    timing.bubble -= timing.busy[stage] / timing.spans.size() / now;
  }
}

/// The seconds that each stage spends summing gradients with their other holders.
std::vector<double> exchange_seconds(const ModelSpec& model, const Layout& layout,
                                     const std::vector<std::vector<int>>& layers,
                                     const Costs& costs) {
  std::vector<int> stage_of_layer(model.layers.size());
  for (int stage = 0; stage < layout.stages(); ++stage) {
    for (const int layer : layers[stage]) stage_of_layer[layer] = stage;
  }
  std::vector<double> seconds(layout.stages());
  for (const BucketSpec& bucket : model.buckets) {
    std::set<int> stages;
    for (const int layer : bucket.layers) stages.insert(stage_of_layer[layer]);
    const double workers = static_cast<double>(stages.size()) * layout.replicas;
    if (!bucket.is_reduced() || workers == 1) continue;
    // Each holder sends the others their shards, and then its own shard's sum.
    const double sent_elements = 2 * (workers - 1) / workers * bucket.elements;
    for (const int layer : bucket.layers) {
      seconds[stage_of_layer[layer]] +=
          2 * costs.link_latency_seconds + sent_elements * costs.link_seconds_per_element;
    }
  }
  return seconds;
}

}  // namespace

std::vector<PieceCost> piece_costs(const ModelSpec& model, const Layout& layout,
                                   const Costs& costs) {
  std::vector<PieceCost> result;
  for (const PieceLayers& piece : piece_layers(model, layout)) {
    const double slowdown = costs.slowdown_of(layout.schedule.stage_of_piece[result.size()]);
    PieceCost& sum = result.emplace_back(PieceCost{0, 0, 0, 0, 0, 0});
    for (int layer = piece.first; layer < piece.end; ++layer) {
      const LayerCost& cost = costs.layers[layer];
      const bool recomputed = piece.recomputes(model, layer);
      sum.forward += slowdown * cost.forward;
      sum.backward_input += slowdown * (cost.backward_input + (recomputed ? cost.forward : 0));
      sum.backward_weight += slowdown * cost.backward_weight;
      sum.transfer = cost.transfer;
      sum.memory += held_bytes(model, layer, recomputed);
      *sum.memory_until_weight += model.layers[layer].load.queued_bytes;
    }
  }
  return result;
}

StepTime predict_step(const ModelSpec& model, const Layout& layout, const Costs& costs,
                      KeepSpans keep_spans) {
  const double crowding = std::max(1.0, layout.workers() / costs.concurrent_workers);
  const std::vector<PieceCost> pieces = piece_costs(model, layout, costs);
  StepTime step{time_schedule(layout.schedule, pieces, crowding > 1 ? KeepSpans::Yes : keep_spans,
                              microbatch_sizes(layout, costs))};
  if (crowding > 1) share_cores(step.timing, layout.lanes(), costs.concurrent_workers);

  const std::vector<std::vector<int>> layers = stage_layers(model, layout);
  const std::vector<double> exchange = exchange_seconds(model, layout, layers, costs);
  double all_reducing = 0;
  double all_updating = 0;
  for (int stage = 0; stage < layout.stages(); ++stage) {
    const HeldElements held = held_elements(model, layers[stage]);
    const double slowdown = costs.slowdown_of(stage);
    // A gradient is ready at some time in the stage's last action.
    const Action& last = layout.schedule.actions[stage].back();
    const double hidden = costs.reduction_overlaps ? duration(last.kind, pieces[last.piece]) : 0;
    const double reducing =
        std::max(0.0, exchange[stage] - hidden) +
        slowdown * costs.norm_seconds_per_element * held.gradients / layout.replicas;
    const double updating = slowdown * costs.update_seconds_per_element * held.trained;
    step.reduce_seconds = std::max(step.reduce_seconds, reducing);
    step.update_seconds = std::max(step.update_seconds, updating);
    all_reducing += reducing;
    all_updating += updating;
  }
  const double share = crowding / layout.stages();
  step.reduce_seconds = std::max(step.reduce_seconds, all_reducing * share);
  step.update_seconds = std::max(step.update_seconds, all_updating * share);
  return step;
}

}  // namespace actorpp
