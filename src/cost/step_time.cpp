#include "cost/step_time.hpp"

#include <algorithm>
#include <map>
#include <numeric>

#include "cost/traffic.hpp"

namespace actorpp {
namespace {

/// Stretches the time in which more workers compute than the cores can serve.
void share_cores(Timing& timing, int pipeline_groups, double concurrent_workers) {
  std::map<double, int> changes;
  for (const auto& spans : timing.spans) {
    for (const Span& span : spans) {
      changes[span.begin] += pipeline_groups;
      changes[span.end] -= pipeline_groups;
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

/// A stage's gradient reduction and weight all-gather, once a step. Their seconds are those that
/// no compute hides.
struct StepEnd {
  Exchange reduction;
  Exchange refresh;
  Exchange muon;
};

std::vector<StepEnd> step_ends(const ModelSpec& model, const Layout& layout,
                               const std::vector<std::vector<int>>& layers,
                               const std::vector<PieceCost>& pieces, const Costs& costs) {
  std::vector<int> stage_of_layer(model.layers.size());
  for (int stage = 0; stage < layout.stages(); ++stage) {
    for (const int layer : layers[stage]) stage_of_layer[layer] = stage;
  }
  std::vector<StepEnd> ends(layout.stages());
  std::vector<int> stages;
  for (const BucketSpec& bucket : model.buckets) {
    stages.clear();
    for (const int layer : bucket.layers) {
      const int stage = stage_of_layer[layer];
      if (std::ranges::count(stages, stage) == 0) stages.push_back(stage);
    }
    const Exchange sent = final_reduction(bucket, static_cast<int>(stages.size()), layout, costs);
    for (const int layer : bucket.layers) ends[stage_of_layer[layer]].reduction.add(sent);
    for (const int stage : stages) ends[stage].refresh.add(refresh(model, bucket, layout, costs));
    ends[stages.front()].muon.add(muon_exchange(bucket, layout, costs));
  }
  // The reduction overlaps the stage's last action, and the all-gather its first.
  const auto hide = [&](Exchange& exchange, const Action& action) {
    exchange.seconds =
        std::max(0.0, exchange.seconds - duration(action.kind, pieces[action.piece]));
  };
  for (int stage = 0; stage < layout.stages() && costs.reduction_overlaps; ++stage) {
    hide(ends[stage].reduction, layout.schedule.actions[stage].back());
    hide(ends[stage].refresh, layout.schedule.actions[stage].front());
  }
  return ends;
}

std::vector<int> tied_stages(const ModelSpec& model, const std::vector<std::vector<int>>& layers) {
  std::vector<int> tied;
  for (int stage = 0; stage < std::ssize(layers); ++stage) {
    const auto is_elsewhere = [&](int layer) {
      return !std::ranges::binary_search(layers[stage], layer);
    };
    const auto is_tied = [&](int bucket) {
      return model.buckets[bucket].trainable &&
             std::ranges::any_of(model.buckets[bucket].layers, is_elsewhere);
    };
    if (std::ranges::any_of(layers[stage], [&](int layer) {
          return std::ranges::any_of(model.layers[layer].buckets, is_tied);
        })) {
      tied.push_back(stage);
    }
  }
  return tied;
}

}  // namespace

std::vector<PieceCost> piece_costs(const ModelSpec& model, const Layout& layout,
                                   const Costs& costs) {
  const bool fused = fuses_backward(layout.schedule);
  std::vector<PieceCost> result;
  for (const PieceLayers& piece : piece_layers(model, layout)) {
    const double slowdown = costs.slowdown_of(layout.schedule.stage_of_piece[result.size()]);
    PieceCost& sum = result.emplace_back(PieceCost{0, 0, 0, 0, 0, 0});
    for (int layer = piece.first; layer < piece.end; ++layer) {
      const bool recomputed = piece.recomputes(model, layer);
      const LayerCost cost = costs.paid(layer, {recomputed, fused});
      sum.forward += slowdown * cost.forward;
      sum.backward_input += slowdown * cost.backward_input;
      sum.backward_weight += slowdown * cost.backward_weight;
      sum.transfer = cost.transfer;
      if (layout.expert > 1 && !costs.traffic.empty()) {
        // The forward and the backward exchange as much. A recomputation's are never hidden.
        ByAxis<Exchange> exposed;
        costs.paid(layer, {false, fused}, &exposed);
        const double each_way = exposed[TrafficAxis::Expert].seconds / 2;
        sum.forward_exchange += slowdown * std::min(each_way, cost.forward);
        sum.backward_exchange += slowdown * std::min(each_way, cost.backward_input);
      }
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
  double all_computing = std::reduce(step.timing.busy.begin(), step.timing.busy.end());
  if (crowding > 1) share_cores(step.timing, layout.pipeline_groups(), costs.concurrent_workers);

  const std::vector<std::vector<int>> layers = stage_layers(model, layout);
  const std::vector<StepEnd> ends = step_ends(model, layout, layers, pieces, costs);
  double all_reducing = 0;
  double all_updating = 0;
  StepTails tails;
  for (int stage = 0; stage < layout.stages(); ++stage) {
    const int64_t gradients = held_elements(model, layers[stage], false).gradients +
                              held_elements(model, layers[stage], true).gradients * layout.expert;
    const double slowdown = costs.slowdown_of(stage);
    const double reducing = ends[stage].reduction.seconds + slowdown *
                                                                costs.norm_seconds_per_element *
                                                                gradients / layout.data_parallel();
    const double updating = ends[stage].refresh.seconds + slowdown * ends[stage].muon.seconds +
                            slowdown * costs.update_seconds_per_element *
                                updated_elements(model, layers[stage], layout);
    step.reduce_seconds = std::max(step.reduce_seconds, reducing);
    step.update_seconds = std::max(step.update_seconds, updating);
    all_reducing += reducing;
    all_updating += updating;
    // A stage that runs ahead updates twice: a preview, and then its state.
    const double again =
        speculates(layout.schedule, stage) ? updating - ends[stage].refresh.seconds : 0;
    all_computing += again;
    tails.seconds.push_back(reducing + updating + again);
  }
  const double per_stage = crowding / layout.stages();
  step.reduce_seconds = std::max(step.reduce_seconds, all_reducing * per_stage);
  step.update_seconds = std::max(step.update_seconds, all_updating * per_stage);
  if (layout.barrier) return step;
  tails.tied_stages = tied_stages(model, layers);
  const double period =
      steady_period(layout.schedule, pieces, microbatch_sizes(layout, costs), tails);
  set_period(step.timing,
             std::max(period, (all_computing + all_reducing + all_updating) * per_stage));
  return step;
}

std::vector<ByAxis<Exchange>> stage_traffic(const ModelSpec& model, const Layout& layout,
                                            const Costs& costs) {
  const std::vector<int>& stage_of = layout.schedule.stage_of_piece;
  const std::vector<double> sizes = microbatch_sizes(layout, costs);
  const double microbatches = layout.schedule.chunks - std::ranges::count(sizes, 0);
  const bool fused = fuses_backward(layout.schedule);
  std::vector<ByAxis<Exchange>> stages(layout.stages());
  for (size_t index = 0; const PieceLayers& piece : piece_layers(model, layout)) {
    const int stage = stage_of[index];
    ByAxis<Exchange> once;
    for (int layer = piece.first; layer < piece.end; ++layer) {
      costs.paid(layer, {piece.recomputes(model, layer), fused}, &once);
    }
    for (const TrafficAxis axis : all_axes) stages[stage][axis].add(once[axis], microbatches);
    ++index;
    if (index == stage_of.size() || stage_of[index] == stage) continue;
    // The output goes on, and as much comes back.
    const Exchange carried{costs.samples * model.layers[piece.end - 1].load.sent_bytes};
    for (const int end : {stage, stage_of[index]}) {
      stages[end][TrafficAxis::Pipeline].add(carried, microbatches);
    }
  }
  const std::vector<std::vector<int>> layers = stage_layers(model, layout);
  const auto ends = step_ends(model, layout, layers, piece_costs(model, layout, costs), costs);
  // Without data parallelism, only tensor-replicated and tied weights are reduced.
  const TrafficAxis axis = layout.data_parallel() > 1 ? TrafficAxis::Replicas
                           : layout.tensor > 1        ? TrafficAxis::Tensor
                                                      : TrafficAxis::Pipeline;
  for (int stage = 0; stage < layout.stages(); ++stage) {
    stages[stage][axis].add(ends[stage].reduction);
    stages[stage][axis].add(ends[stage].refresh);
    stages[stage][axis].add(ends[stage].muon);
    stages[stage][TrafficAxis::Offload].add(costs.offload_per_element,
                                            updated_elements(model, layers[stage], layout));
  }
  return stages;
}

}  // namespace actorpp
