#include "cost/measured_costs.hpp"

#include <algorithm>
#include <array>
#include <numeric>

namespace actorpp {
namespace {

constexpr int fitting_rounds = 64;
constexpr std::array compute_parts = {&LayerCost::forward, &LayerCost::backward_input,
                                      &LayerCost::backward_weight};

/// One microbatch's seconds in a layer as they were on its stage, without any recomputing.
struct Observation {
  int twin = 0;
  int stage = 0;
  LayerCost cost;
};

/// The step waits for a stage's slowest worker.
const WorkerProfile& slowest_worker(const Layout& layout, const std::vector<WorkerProfile>& workers,
                                    int stage) {
  return *std::ranges::max_element(
      std::span(workers).subspan(layout.worker(stage, 0), layout.pipeline_groups()), {},
      &WorkerProfile::compute_seconds);
}

/// By layer, its time over that with an even load: the whole expert-parallel group waits for the
/// worker whose experts get most tokens.
std::vector<double> imbalance_factors(const ModelSpec& model, const Layout& layout,
                                      std::span<const ExpertLoad> expert_load) {
  std::vector<double> factors(model.layers.size(), 1);
  for (const auto& [layer, tokens] : expert_load) {
    std::vector<double> by_worker(layout.expert);
    for (size_t expert = 0; expert < tokens.size(); ++expert) {
      by_worker[expert * layout.expert / tokens.size()] += static_cast<double>(tokens[expert]);
    }
    const double mean = std::reduce(by_worker.begin(), by_worker.end()) / layout.expert;
    const LayerLoad& load = model.layers[layer].load;
    if (mean == 0) continue;
    factors[layer] +=
        (std::ranges::max(by_worker) / mean - 1) * load.expert_flops / load.forward_flops;
  }
  return factors;
}

std::vector<Observation> observe(const ModelSpec& model, const Layout& layout,
                                 const std::vector<WorkerProfile>& workers, const Costs& prior,
                                 const std::vector<double>& imbalance) {
  const std::vector<PieceLayers> pieces = piece_layers(model, layout);
  // Empty microbatches take no time.
  const double chunks =
      layout.schedule.chunks - std::ranges::count(microbatch_sizes(layout, prior), 0);
  std::vector<Observation> observations;
  for (int stage = 0; stage < layout.stages(); ++stage) {
    for (const LayerSeconds& seconds : slowest_worker(layout, workers, stage).layers) {
      LayerCost cost{seconds.forward / chunks, seconds.backward_input / chunks,
                     seconds.backward_weight / chunks};
      const auto piece = std::ranges::upper_bound(pieces, seconds.layer, {}, &PieceLayers::end);
      if (piece->recomputes(model, seconds.layer)) {
        cost.backward_input = std::max(0.0, cost.backward_input - cost.forward);
      }
      const LayerCost& expected = prior.layers[seconds.layer];
      if (cost.backward_weight == 0 && expected.backward_weight > 0) {
        cost.backward_weight = cost.backward_input * expected.backward_weight /
                               (expected.backward_input + expected.backward_weight);
        cost.backward_input -= cost.backward_weight;
      }
      for (const auto part : compute_parts) cost.*part /= imbalance[seconds.layer];
      observations.push_back({model.layers[seconds.layer].twin, stage, cost});
    }
  }
  return observations;
}

/// Fits seconds = slowdown[stage] x work[twin] by alternating updates, from the prior's work.
/// The fastest stage gets 1.
std::vector<double> fit_slowdowns(const std::vector<Observation>& observations, int stages,
                                  const Costs& prior) {
  std::vector<double> slowdown(stages, 1);
  std::vector<double> work;
  work.reserve(prior.layers.size());
  for (const LayerCost& layer : prior.layers) work.push_back(layer.compute());
  const auto refit = [&](std::vector<double>& factors, int Observation::* index) {
    std::vector<double> measured(factors.size());
    std::vector<double> fitted(factors.size());
    for (const Observation& seen : observations) {
      measured[seen.*index] += seen.cost.compute();
      fitted[seen.*index] += slowdown[seen.stage] * work[seen.twin];
    }
    for (size_t at = 0; at < factors.size(); ++at) {
      if (measured[at] > 0 && fitted[at] > 0) factors[at] *= measured[at] / fitted[at];
    }
  };
  for (int round = 0; round < fitting_rounds; ++round) {
    refit(slowdown, &Observation::stage);
    refit(work, &Observation::twin);
  }
  const double fastest = std::ranges::min(slowdown);
  for (double& factor : slowdown) factor /= fastest;
  return slowdown;
}

}  // namespace

Costs measured_costs(const ModelSpec& model, const Layout& layout,
                     const std::vector<WorkerProfile>& workers, Costs prior,
                     std::span<const ExpertLoad> expert_load) {
  const std::vector<double> imbalance = imbalance_factors(model, layout, expert_load);
  const std::vector<Observation> observations = observe(model, layout, workers, prior, imbalance);
  Costs costs = std::move(prior);
  costs.traffic.clear();  // a layer's seconds include its waits
  costs.slowdown = fit_slowdowns(observations, layout.stages(), costs);

  std::vector<LayerCost> totals(model.layers.size());
  std::vector<double> weights(model.layers.size());
  for (const Observation& seen : observations) {
    for (const auto part : compute_parts) totals[seen.twin].*part += seen.cost.*part;
    weights[seen.twin] += costs.slowdown[seen.stage];
  }
  for (size_t layer = 0; layer < model.layers.size(); ++layer) {
    const int twin = model.layers[layer].twin;
    if (totals[twin].compute() <= 0) continue;
    for (const auto part : compute_parts) {
      costs.layers[layer].*part = imbalance[layer] * totals[twin].*part / weights[twin];
    }
  }

  const std::vector<std::vector<int>> layers = stage_layers(model, layout);
  double seconds = 0;
  double elements = 0;
  for (int stage = 0; stage < layout.stages(); ++stage) {
    seconds += slowest_worker(layout, workers, stage).update_seconds;
    elements += costs.slowdown[stage] * updated_elements(model, layers[stage], layout);
  }
  if (seconds > 0 && elements > 0) costs.update_seconds_per_element = seconds / elements;
  return costs;
}

Costs mean_costs(std::span<const Costs> steps) {
  Costs mean = steps.back();
  const auto average = [&](const auto& field_of) {
    double sum = 0;
    for (const Costs& step : steps) sum += field_of(step);
    return sum / steps.size();
  };
  for (size_t layer = 0; layer < mean.layers.size(); ++layer) {
    for (const auto part : compute_parts) {
      mean.layers[layer].*part =
          average([&](const Costs& step) { return step.layers[layer].*part; });
    }
  }
  for (size_t stage = 0; stage < mean.slowdown.size(); ++stage) {
    mean.slowdown[stage] = average([&](const Costs& step) { return step.slowdown[stage]; });
  }
  mean.norm_seconds_per_element =
      average([](const Costs& step) { return step.norm_seconds_per_element; });
  mean.update_seconds_per_element =
      average([](const Costs& step) { return step.update_seconds_per_element; });
  return mean;
}

}  // namespace actorpp
