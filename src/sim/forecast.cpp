#include "sim/forecast.hpp"

#include <algorithm>
#include <cmath>

#include "cost/step_time.hpp"
#include "sim/simulate.hpp"

namespace actorpp {
namespace {

constexpr int64_t most_simulated_messages = 2'000'000;

/// A reduction's messages grow with the square of the replicas.
int64_t messages_of(const ModelSpec& model, const Layout& layout) {
  const int64_t replicas = layout.replicas;
  return 2 * replicas *
         (int64_t{layout.schedule.pieces()} * layout.schedule.chunks +
          replicas * std::ssize(model.buckets));
}

StepCosts step_costs(const ModelSpec& model, const Layout& layout, const Costs& costs) {
  const GroupLink& link =
      layout.data_parallel() > 1 ? costs.links.data_parallel : costs.links.stages;
  StepCosts step{.pieces = piece_costs(model, layout, costs),
                 .link_latency_seconds = link.latency_seconds,
                 .link_seconds_per_element = element_bytes * link.seconds_per_byte,
                 .norm_seconds_per_element = costs.norm_seconds_per_element,
                 .reduction_overlaps = costs.reduction_overlaps};
  for (const LayerCost& layer : costs.layers) step.layer_shares.push_back(layer.compute());
  for (const std::vector<int>& layers : stage_layers(model, layout)) {
    step.update_seconds.push_back(costs.update_seconds_per_element *
                                  held_elements(model, layers).trained);
  }
  return step;
}

}  // namespace

std::vector<double> peak_in_flight(const Schedule& schedule, std::vector<PieceCost> pieces) {
  std::vector<double> whole(schedule.stages());
  for (int piece = 0; piece < schedule.pieces(); ++piece) {
    pieces[piece].memory_until_weight.reset();
    if (pieces[piece].memory == 0) pieces[piece].memory = 1;  // an embedding saves nothing
    whole[schedule.stage_of_piece[piece]] += pieces[piece].memory;
  }
  std::vector<double> peaks(schedule.stages());
  for (int stage = 0; stage < schedule.stages(); ++stage) {
    // Rounded, since thirds do not add up in binary.
    peaks[stage] =
        std::round(1e9 * peak_memory(schedule.actions[stage], pieces) / whole[stage]) / 1e9;
  }
  return peaks;
}

Forecast forecast_step(const MemoryModel& memory, const Layout& layout, const Costs& costs) {
  const ModelSpec& model = memory.parts().busiest();
  Forecast forecast{.peak_in_flight = std::vector<double>(layout.ranks),
                    .peak_bytes = memory.ranks(layout)};
  // The state machines' clock gives every worker a device of its own, and equal microbatches.
  // Tensor and context parallelism, ZeRO, overlapped pairs and the period are left to the formulas,
  // which time one pipeline group.
  const bool is_plain = layout.pipeline_groups() == layout.replicas && layout.zero == 0 &&
                        layout.barrier && layout.schedule.overlapped.empty();
  if (is_plain && costs.concurrent_workers >= layout.workers() &&
      microbatch_sizes(layout, costs).empty() &&
      messages_of(model, layout) <= most_simulated_messages) {
    SimulatedStep step = simulate_step(model, layout, step_costs(model, layout, costs));
    forecast.seconds = step.seconds;
    forecast.timing = std::move(step.pipeline);
  } else {
    StepTime step = predict_step(model, layout, costs, KeepSpans::Yes);
    forecast.seconds = step.seconds();
    forecast.timing = std::move(step.timing);
  }
  for (const ByAxis<Exchange>& stage : stage_traffic(model, layout, costs)) {
    for (const TrafficAxis axis : all_axes) {
      Exchange& most = forecast.traffic[axis];
      most = {std::max(most.bytes, stage[axis].bytes), std::max(most.seconds, stage[axis].seconds)};
    }
  }
  const auto by_stage = peak_in_flight(layout.schedule, piece_costs(model, layout, costs));
  for (int worker = 0; worker < layout.workers(); ++worker) {
    double& peak = forecast.peak_in_flight[layout.rank_of(worker)];
    peak = std::max(peak, by_stage[layout.stage_of(worker)]);
  }
  return forecast;
}

}  // namespace actorpp
