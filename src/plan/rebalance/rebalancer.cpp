#include "plan/rebalance/rebalancer.hpp"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <map>
#include <numeric>
#include <span>

#include "cost/measured_costs.hpp"
#include "cost/memory.hpp"
#include "cost/step_time.hpp"
#include "cost/traffic.hpp"
#include "plan/rebalance/resplit.hpp"
#include "plan/resolve/devices.hpp"

namespace actorpp {
namespace {

constexpr double least_move_gain = 0.03;  // of a step
constexpr size_t least_evidence_steps = 3;
constexpr size_t remembered_steps = 48;
constexpr double noise_margin = 3;  // in standard errors of the mean gain
constexpr double payback = 2;       // the steps left must repay the move this many times
constexpr double move_overhead_seconds = 0.005;
constexpr double search_fraction = 0.005;  // of the run, at most
constexpr double search_seconds_per_piece_pair = 20e-6;

double quantile(std::vector<double> values, double fraction) {
  std::ranges::sort(values);
  return values[static_cast<size_t>(fraction * static_cast<double>(values.size() - 1))];
}

/// The deviation of noise about a level that may jump: neighbours' differences ignore the jumps.
double noise_of(const std::vector<double>& series) {
  std::vector<double> differences;
  for (size_t index = 1; index < series.size(); ++index) {
    differences.push_back(std::abs(series[index] - series[index - 1]));
  }
  // For normal noise, the median difference is about one deviation. Few differences can all be
  // small by luck.
  const double count = static_cast<double>(differences.size());
  return quantile(differences, 0.5 + 1 / count) * (1 + 2 / count);
}

class Rebalancer {
 public:
  Rebalancer(Topology topology, const ModelSpec& model, double rank_bytes)
      : topology_(std::move(topology)),
        memory_(topology_, model, asks_for_accelerators(topology_)),
        rank_bytes_(rank_bytes) {}

  std::optional<Layout> operator()(const Layout& current, const StepEvent& step,
                                   int64_t steps_left) {
    if (current.stages() == 1 || std::ssize(step.workers) != current.workers()) return std::nullopt;
    remember(current, step);
    if (history_.size() < least_evidence_steps || !may_search(current, step)) return std::nullopt;

    // The latest steps show a large change soon, and many of them show a small one through noise.
    for (size_t steps = least_evidence_steps; steps <= fresh_steps_; steps *= 2) {
      const Costs costs = mean_costs(std::span(history_).last(steps));
      Layout better = resplit(topology_, memory_, current, costs, rank_bytes_);
      if (better.blocks == current.blocks || !is_proven(current, better, steps)) continue;
      const double saved = seconds(current, costs) - seconds(better, costs);
      if (saved * steps_left < payback * move_seconds(current, better, costs)) continue;
      ++times_left_[current.blocks];
      fresh_steps_ = steps;
      return better;
    }
    return std::nullopt;
  }

 private:
  const ModelSpec& part() const { return memory_.parts().busiest(); }

  double seconds(const Layout& layout, const Costs& costs) const {
    return predict_step(part(), layout, costs).seconds();
  }

  void remember(const Layout& layout, const StepEvent& step) {
    Costs prior = history_.empty() ? layout_costs(topology_, part(), assumed_hardware(topology_),
                                                  extent_of(layout))
                                   : mean_costs(history_);
    if (history_.size() == remembered_steps) history_.erase(history_.begin());
    history_.push_back(
        measured_costs(part(), layout, step.workers, std::move(prior), step.expert_load));
    fresh_steps_ = std::min(fresh_steps_ + 1, remembered_steps);
  }

  /// Where steps are very short, looking for a better split after each would itself slow the run.
  bool may_search(const Layout& layout, const StepEvent& step) {
    const int pieces = layout.schedule.pieces();
    search_debt_ -= search_fraction * step.seconds;
    if (search_debt_ > 0 && history_.size() == remembered_steps) return false;
    search_debt_ = search_seconds_per_piece_pair * pieces * pieces;
    return true;
  }

  /// Whether `better` would have won the latest `steps`, by more than noise explains. Going back to
  /// a split takes twice the steps for each time that it was left, so swings die out.
  bool is_proven(const Layout& current, const Layout& better, size_t steps) {
    size_t needed = least_evidence_steps;
    if (const auto left = times_left_.find(better.blocks); left != times_left_.end()) {
      needed = std::min(needed << std::min(left->second, 8), remembered_steps);
    }
    steps = std::max(steps, needed);
    if (steps > fresh_steps_) return false;

    // The gain is flat wherever one stage is the bottleneck of both splits, which hides the noise.
    // The speed of the stage that gives most against the one that takes most does not.
    std::vector<int> change(current.stages());
    for (int piece = 0; piece < current.schedule.pieces(); ++piece) {
      change[current.schedule.stage_of_piece[piece]] +=
          better.blocks[piece] - current.blocks[piece];
    }
    const auto [giver, taker] = std::ranges::minmax_element(change);
    std::vector<double> speeds;
    std::vector<double> gains;
    for (const Costs& costs : history_) {
      speeds.push_back(std::log(costs.slowdown[giver - change.begin()] /
                                costs.slowdown[taker - change.begin()]));
      gains.push_back(std::log(seconds(current, costs) / seconds(better, costs)));
    }
    const std::vector<double> latest(gains.end() - static_cast<ptrdiff_t>(steps), gains.end());
    const double mean = std::accumulate(latest.begin(), latest.end(), 0.0) / latest.size();
    const double noise = std::max(noise_of(gains), noise_of(speeds));
    const auto last = std::span(gains).last(least_evidence_steps);
    return std::ranges::min(last) > 0 && quantile(latest, 0.25) > 0 &&
           quantile(latest, 0.5) > least_move_gain &&
           mean > least_move_gain + noise_margin * noise / std::sqrt(latest.size());
  }

  /// Assumes that one link carries all the state that a pipeline group moves between stages.
  double move_seconds(const Layout& from, const Layout& to, const Costs& costs) const {
    const auto before = stage_layers(part(), from);
    const auto after = stage_layers(part(), to);
    std::vector<int> moved;
    for (int stage = 0; stage < from.stages(); ++stage) {
      std::ranges::set_difference(after[stage], before[stage], std::back_inserter(moved));
    }
    const WorkerMemory state = memory_.state(moved, from.data_parallel());
    return move_overhead_seconds + costs.links.stages.seconds(state.total() - state.checkpoint);
  }

  Topology topology_;
  MemoryModel memory_;
  double rank_bytes_;
  std::vector<Costs> history_;  // oldest first; costs outlive a move, as they hold for any split
  size_t fresh_steps_ = 0;      // that count as evidence; older ones only estimate the noise
  std::map<std::vector<int>, int> times_left_;
  double search_debt_ = 0;  // in seconds
};

}  // namespace

RebalancePolicy measured_rebalancer(const Topology& topology, const ModelSpec& model,
                                    int64_t rank_memory_bytes) {
  return Rebalancer(topology, model, static_cast<double>(rank_memory_bytes));
}

}  // namespace actorpp
