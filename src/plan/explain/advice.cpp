#include "plan/explain/advice.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "actorpp/error.hpp"
#include "base/text.hpp"
#include "cost/measured_costs.hpp"
#include "cost/memory.hpp"
#include "cost/step_time.hpp"
#include "cost/traffic.hpp"
#include "plan/rebalance/resplit.hpp"
#include "plan/resolve/devices.hpp"
#include "plan/resolve/resolve.hpp"
#include "schedule/fixed.hpp"

namespace actorpp {
namespace {

constexpr double least_advised_gain = 0.02;
constexpr double least_memory_change = 0.05;
constexpr double notable_slowdown = 1.25;
constexpr int64_t most_forwards_tried = 1 << 18;

/// Times measured while workers shared the cores, as they would be with a core each.
Costs without_crowding(const ModelSpec& model, const Layout& layout, Costs costs,
                       double concurrent_workers) {
  const auto busy = [&] {
    const std::vector<double> stages = predict_step(model, layout, costs).timing.busy;
    return std::accumulate(stages.begin(), stages.end(), 0.0);
  };
  const double measured = busy();
  costs.concurrent_workers = concurrent_workers;
  const double scale = measured / busy();
  for (double& slowdown : costs.slowdown) slowdown *= scale;
  costs.update_seconds_per_element *= concurrent_workers / layout.workers() / scale;
  return costs;
}

/// Tries one change at a time against the measured costs.
class Adviser {
 public:
  Adviser(const Topology& topology, const ModelSpec& model, const MemoryModel& memory,
          const Layout& layout, const Costs& costs)
      : topology_(with_layout(topology, layout)),
        model_(model),
        memory_(memory),
        part_(memory.parts().busiest()),
        layout_(layout),
        costs_(costs),
        step_(predict_step(part_, layout, costs)) {}

  std::vector<std::string> advice() const {
    std::vector<Change> changes = {best_chunks(), no_recompute()};
    // With too few cores, times reflect contention, and other stages use the cores in a bubble.
    if (!crowded()) changes.insert(changes.end(), {best_schedule(), best_split()});
    std::erase_if(changes, [](const Change& change) { return change.gain < least_advised_gain; });
    std::ranges::stable_sort(changes, std::greater(), &Change::gain);
    std::vector<std::string> lines;
    lines.reserve(changes.size());
    for (const Change& change : changes) lines.push_back(sentence(change));
    if (lines.empty()) {
      lines.push_back(fmt::format(
          "No other chunks, schedule, layers or recompute would cut the step by {:.0f}% or more.",
          100 * least_advised_gain));
    }
    add_machine_notes(lines);
    return lines;
  }

 private:
  struct Change {
    std::string setting;
    double gain = 0;
    double peak_bytes = 0;
  };

  bool crowded() const { return costs_.concurrent_workers < layout_.workers(); }

  double peak_bytes(const Layout& layout) const { return std::ranges::max(memory_.ranks(layout)); }

  double samples(const Layout& layout) const {
    return microbatch_samples(topology_, layout.replicas, layout.schedule.chunks);
  }

  Change judged(std::string setting, const Layout& layout) const {
    const Costs costs = resized(costs_, topology_, part_, samples(layout_), samples(layout));
    const double peak = peak_bytes(layout);
    const std::optional<double> limit = topology_.parallel.memory_limit;
    if (limit && peak + memory_.overhead_bytes(layout, layout.stages(), peak) > *limit) return {};
    return {std::move(setting), 1 - predict_step(part_, layout, costs).seconds() / step_.seconds(),
            peak};
  }

  /// Empty if the model or the schedule does not allow the change.
  std::optional<Layout> resolved(const Topology& changed) const {
    const int64_t forwards = int64_t{layout_.schedule.pieces()} * *changed.pipeline.chunks;
    if (forwards > most_forwards_tried) return std::nullopt;
    try {
      return resolve_layout(changed, model_, layout_.ranks);
    } catch (const InputError&) {
      return std::nullopt;
    }
  }

  /// A later candidate asks for more, in chunks or memory, so it must be clearly better.
  static void keep_better(Change& best, Change change) {
    if (change.gain > best.gain + least_advised_gain / 2) best = std::move(change);
  }

  Change best_chunks() const {
    Change best;
    const int64_t batch = replica_samples(topology_, layout_.replicas);
    for (int chunks = 1; chunks <= std::min<int64_t>(batch, 8 * layout_.schedule.chunks);
         ++chunks) {
      const bool is_round = batch % chunks == 0 || chunks == 2 * layout_.schedule.chunks;
      if (!is_round || 8 * chunks < layout_.schedule.chunks) continue;
      Topology changed = topology_;
      changed.pipeline.chunks = chunks;
      if (const auto layout = resolved(changed)) {
        keep_better(best, judged(fmt::format("chunks = {}", chunks), *layout));
      }
    }
    return best;
  }

  Change best_schedule() const {
    Change best;
    for (const FixedSchedule& schedule : fixed_schedules()) {
      if (layout_.stages() == 1 || schedule.name == layout_.schedule.name) continue;
      Topology changed = topology_;
      changed.pipeline.schedule = schedule.name;
      changed.pipeline.virtual_stages.reset();
      changed.pipeline.ordinals.clear();
      const bool resplits =
          schedule.default_virtual_stages * layout_.stages() != layout_.schedule.pieces();
      if (resplits) {
        changed.pipeline.layers = Topology::Split::ByCost;
        changed.pipeline.recompute = std::ranges::max(layout_.recompute) > 0;
      }
      std::optional<Layout> layout = resolved(changed);
      if (!layout) continue;
      std::string setting = fmt::format("schedule = \"{}\"", schedule.name);
      if (resplits) {
        layout = resplit(changed, memory_, *layout, costs_);
        setting += " with layers = " + list_text(layout->blocks);
      }
      keep_better(best, judged(std::move(setting), *layout));
    }
    return best;
  }

  Change best_split() const {
    const Layout layout = resplit(topology_, memory_, layout_, costs_);
    return judged("layers = " + list_text(layout.blocks), layout);
  }

  Change no_recompute() const {
    Layout layout = layout_;
    std::ranges::fill(layout.recompute, 0);
    return judged("recompute = false", layout);
  }

  std::string sentence(const Change& change) const {
    const double now = peak_bytes(layout_);
    const std::string memory = std::abs(change.peak_bytes - now) < least_memory_change * now
                                   ? ""
                                   : fmt::format(", and take the fullest rank from {} to {}",
                                                 bytes_text(now), bytes_text(change.peak_bytes));
    return fmt::format("{} would cut the step by about {:.0f}%{}.", change.setting,
                       100 * change.gain, memory);
  }

  void add_machine_notes(std::vector<std::string>& lines) const {
    if (crowded()) {
      lines.push_back(fmt::format(
          "The cores serve {:.3g} of the {} workers at a time, so one stage's idle time is "
          "another's turn; more cores would help most.",
          costs_.concurrent_workers, layout_.workers()));
      return;
    }
    const auto [fastest, slowest] = std::ranges::minmax_element(costs_.slowdown);
    if (*slowest < notable_slowdown * *fastest) return;
    lines.push_back(fmt::format(
        "Stage {} takes {:.1f} times as long as stage {} for the same work.",
        slowest - costs_.slowdown.begin(), *slowest / *fastest, fastest - costs_.slowdown.begin()));
  }

  Topology topology_;
  const ModelSpec& model_;
  const MemoryModel& memory_;
  const ModelSpec& part_;
  const Layout& layout_;
  const Costs& costs_;
  StepTime step_;
};

}  // namespace

StepReview review_step(const Topology& topology, const ModelSpec& model, const Layout& layout,
                       const std::vector<WorkerProfile>& workers, double concurrent_workers) {
  const MemoryModel memory(topology, model, on_accelerators(layout.devices));
  const ModelSpec& part = memory.parts().busiest();
  Costs costs =
      measured_costs(part, layout, workers,
                     layout_costs(topology, part, assumed_hardware(topology), extent_of(layout)));
  if (concurrent_workers > 0 && concurrent_workers < layout.workers()) {
    costs = without_crowding(part, layout, std::move(costs), concurrent_workers);
  }
  StepTime step = predict_step(part, layout, costs, KeepSpans::Yes);
  return {.predicted_seconds = step.seconds(),
          .predicted_spans = std::move(step.timing.spans),
          .predicted_peak_memory_bytes = memory.ranks(layout),
          .advice = Adviser(topology, model, memory, layout, costs).advice()};
}

}  // namespace actorpp
