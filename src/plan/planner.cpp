#include "plan/planner.hpp"

#include <algorithm>
#include <map>
#include <ranges>
#include <set>

#include "plan/devices.hpp"
#include "plan/shape_fitter.hpp"
#include "plan/split.hpp"
#include "schedule/fixed.hpp"

namespace actorpp {
namespace {

constexpr int64_t most_forwards = 1 << 18;  // pieces x chunks; more would gain under 1%
constexpr size_t spare_finalists = 3;       // refining may change the order
constexpr size_t searched_finalists = 2;    // that also try schedule = "auto"
constexpr double least_search_gain = 0.005;
constexpr int most_interleaved_pieces = 4;

int most_stages(const ModelSpec& model) { return std::min(model.blocks() + 2, max_stages); }

int most_chunks(const Topology& topology, int replicas, int pieces) {
  return static_cast<int>(std::clamp<int64_t>(
      std::min(replica_samples(topology, replicas), most_forwards / pieces), 1, max_chunks));
}

/// Microbatches of 1, 2, 4, ... samples, or of the next size up that divides the batch.
std::set<int> chunk_choices(const Topology& topology, int replicas, int pieces) {
  const int64_t samples = replica_samples(topology, replicas);
  const int most = most_chunks(topology, replicas, pieces);
  std::set<int> choices = {most};
  for (int chunks = most / 2; chunks >= 1; chunks /= 2) {
    while (samples % chunks != 0) --chunks;
    choices.insert(chunks);
  }
  return choices;
}

std::vector<Shape> all_shapes(const Topology& topology, const ModelSpec& model, int ranks) {
  std::vector<Shape> shapes;
  for (int stages = 1; stages <= std::min(ranks, most_stages(model)); ++stages) {
    if (ranks % stages != 0) continue;
    for (const FixedSchedule& schedule : fixed_schedules()) {
      // GPipe is never faster or smaller than 1F1B, and one stage has no bubble to fill.
      if (schedule.name == "gpipe" || (stages == 1 && schedule.name != "1f1b")) continue;
      for (int lanes = schedule.default_virtual_stages; lanes <= most_interleaved_pieces; ++lanes) {
        if (!schedule.takes(lanes) || stages * lanes > model.blocks() + 2) continue;
        for (const int chunks : chunk_choices(topology, ranks / stages, stages * lanes)) {
          shapes.push_back({stages, ranks / stages, chunks, std::string(schedule.name), lanes});
        }
      }
    }
  }
  return shapes;
}

/// The fastest layouts, one for each stages and schedule. Shapes are tried in the order of their
/// bounds, until none can enter.
std::vector<Layout> finalists(const ShapeFitter& fitter, const std::vector<Shape>& shapes,
                              size_t count) {
  std::multimap<double, const Shape*> by_bound;
  for (const Shape& shape : shapes) {
    if (const auto bound = fitter.least_seconds(shape)) by_bound.emplace(*bound, &shape);
  }
  std::multimap<double, Layout> best;
  for (const auto& [bound, shape] : by_bound) {
    if (best.size() == count && bound >= best.rbegin()->first) break;
    const auto rival = std::ranges::find_if(best, [&, shape = shape](const auto& entry) {
      return entry.second.stages() == shape->stages &&
             entry.second.schedule.name == shape->schedule;
    });
    if (rival != best.end() && bound >= rival->first) continue;
    std::optional<Layout> layout = fitter.fit(*shape);
    if (!layout) continue;
    const double seconds = fitter.seconds(*layout);
    if (rival != best.end()) {
      if (seconds >= rival->first) continue;
      best.erase(rival);
    }
    best.emplace(seconds, std::move(*layout));
    if (best.size() > count) best.erase(std::prev(best.end()));
  }
  std::vector<Layout> layouts;
  for (auto& entry : best) layouts.push_back(std::move(entry.second));
  return layouts;
}

void sort_by_time(std::vector<Plan>& plans) {
  std::ranges::stable_sort(plans, {}, [](const Plan& plan) { return plan.step.seconds(); });
}

}  // namespace

std::vector<Plan> best_plans(const Topology& topology, const ModelSpec& model,
                             const Cluster& cluster, size_t count) {
  const ShapeFitter fitter(topology, model, cluster);
  std::vector<Plan> plans;
  for (const Layout& layout :
       finalists(fitter, all_shapes(topology, model, cluster.ranks), count + spare_finalists)) {
    if (auto plan = fitter.plan(fitter.refined(layout), layout.schedule.name)) {
      plans.push_back(std::move(*plan));
    }
  }
  sort_by_time(plans);

  std::optional<Plan> searched;
  for (const Plan& fixed : plans | std::views::take(searched_finalists)) {
    std::optional<Plan> plan = fitter.plan(fixed.layout, "auto");
    const double to_beat = (searched ? *searched : plans.front()).step.seconds();
    if (plan && plan->step.seconds() < to_beat * (1 - least_search_gain))
      searched = std::move(plan);
  }
  if (searched) plans.insert(plans.begin(), std::move(*searched));
  if (plans.size() > count) plans.resize(count);
  return plans;
}

std::optional<Plan> smallest_plan(const Topology& topology, const ModelSpec& model,
                                  const Cluster& cluster) {
  const ShapeFitter fitter(topology, model, cluster);
  // Nothing holds less than 1F1B does with the smallest microbatches.
  const auto fit = [&](int stages, int replicas) -> std::optional<Layout> {
    const Shape shape{stages, replicas, most_chunks(topology, replicas, stages)};
    return fitter.least_seconds(shape) ? fitter.fit(shape) : std::nullopt;
  };
  std::optional<Layout> best;
  for (int stages = 1; stages <= most_stages(model); ++stages) {
    const int most_replicas = static_cast<int>(std::min<int64_t>(
        (best ? best->workers() - 1 : max_workers) / stages, topology.train.batch_size));
    if (most_replicas < 1 || !fit(stages, most_replicas)) continue;
    // Replicas share out the samples and the checkpoint's copy, so more of them never need more.
    const auto counts = std::views::iota(1, most_replicas);
    const auto too_few = [&](int replicas) { return !fit(stages, replicas); };
    best =
        fit(stages,
            static_cast<int>(std::ranges::partition_point(counts, too_few) - counts.begin()) + 1);
  }
  return best ? fitter.plan(*best, best->schedule.name) : std::nullopt;
}

double least_rank_bytes(const Topology& topology, const ModelSpec& model,
                        const Hardware& hardware) {
  const int stages = most_stages(model);
  Topology one_sample = topology;
  one_sample.train.batch_size = 1;
  Layout layout{.ranks = stages, .schedule = make_schedule("1f1b", {.stages = stages})};
  set_blocks(layout, even_split(model.blocks(), stages), true);
  return std::ranges::max(MemoryModel(one_sample, model, hardware.accelerator).ranks(layout));
}

}  // namespace actorpp
