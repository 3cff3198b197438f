#include "plan/explain/reasons.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <numeric>

#include "base/text.hpp"
#include "cost/traffic.hpp"
#include "cost/worker_parts.hpp"

namespace actorpp {
namespace {

constexpr std::array<std::string_view, 10> uses = {
    "computing",      "recomputing",       "tensor traffic", "sequence traffic",   "expert traffic",
    "ZeRO's traffic", "offload's traffic", "waiting",        "reducing gradients", "updating"};

/// The mean worker's seconds in each of `uses`.
std::array<double, uses.size()> time_spent(const ModelSpec& model, const Cluster& cluster,
                                           const Plan& plan) {
  const Layout& layout = plan.layout;
  const WorkerParts parts(model, plan.topology.parallel);
  const ModelSpec& part = parts.busiest();
  const Costs costs = layout_costs(plan.topology, part, cluster.hardware, extent_of(layout));
  const bool fused = fuses_backward(layout.schedule);
  double computing = 0;
  double recomputing = 0;
  double busy = 0;
  ByAxis<Exchange> traffic;
  for (const PieceLayers& piece : piece_layers(part, layout)) {
    for (int layer = piece.first; layer < piece.end; ++layer) {
      const bool recomputed = piece.recomputes(part, layer);
      computing += costs.layers[layer].compute();
      if (recomputed) recomputing += costs.layers[layer].forward;
      busy += costs.paid(layer, {recomputed, fused}, &traffic).compute();
    }
  }
  const double times = static_cast<double>(layout.schedule.chunks) / layout.stages();
  // What overlapped pairs hide of the experts' exchanges.
  const std::vector<double>& by_stage = plan.step.timing.busy;
  const double hidden =
      layout.schedule.overlapped.empty()
          ? 0
          : std::max(0.0, times * busy -
                              std::reduce(by_stage.begin(), by_stage.end()) / layout.stages());
  const double ending = plan.step.reduce_seconds + plan.step.update_seconds;
  return {times * computing,
          times * recomputing,
          times * traffic[TrafficAxis::Tensor].seconds,
          times * traffic[TrafficAxis::Context].seconds,
          times * traffic[TrafficAxis::Expert].seconds - hidden,
          times * traffic[TrafficAxis::Replicas].seconds,
          times * traffic[TrafficAxis::Offload].seconds,
          plan.step.seconds() - ending - times * busy + hidden,
          plan.step.reduce_seconds,
          plan.step.update_seconds};
}

}  // namespace

std::vector<std::string> explain_plans(const ModelSpec& model, const Cluster& cluster,
                                       const std::vector<Plan>& plans) {
  const Plan& best = plans.front();
  const auto best_spent = time_spent(model, cluster, best);
  std::vector<std::string> shares;
  for (size_t use = 0; use < uses.size(); ++use) {
    const double percent = 100 * best_spent[use] / best.step.seconds();
    if (percent >= 0.5) shares.push_back(fmt::format("{:.0f}% {}", percent, uses[use]));
  }
  std::vector<std::string> reasons = {
      fmt::format("The fastest that fits: a worker's step is {}.", fmt::join(shares, ", "))};

  for (size_t index = 1; index < plans.size(); ++index) {
    const Plan& plan = plans[index];
    auto extra = time_spent(model, cluster, plan);
    for (size_t use = 0; use < uses.size(); ++use) extra[use] -= best_spent[use];
    const auto* worst = std::ranges::max_element(extra);
    const double slower = 100 * (plan.step.seconds() / best.step.seconds() - 1);
    const std::string time = slower < 0.05
                                 ? "As fast"
                                 : fmt::format("{:.1f}% slower: {} more {}", slower,
                                               seconds_text(*worst), uses[worst - extra.begin()]);
    const double saved_bytes = best.peak_bytes - plan.peak_bytes;
    reasons.push_back(
        saved_bytes > 0.02 * best.peak_bytes
            ? fmt::format("{}. It needs {} less memory.", time, bytes_text(saved_bytes))
            : time + ".");
  }
  return reasons;
}

}  // namespace actorpp
