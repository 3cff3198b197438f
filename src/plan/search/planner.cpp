#include "plan/search/planner.hpp"

#include <algorithm>
#include <bit>
#include <map>
#include <ranges>
#include <set>
#include <tuple>

#include "plan/resolve/devices.hpp"
#include "plan/resolve/split.hpp"
#include "plan/search/pins.hpp"
#include "plan/search/shape_fitter.hpp"
#include "plan/search/variants.hpp"
#include "schedule/fixed.hpp"

namespace actorpp {
namespace {

constexpr int64_t most_forwards = 1 << 18;  // pieces x chunks; more would gain under 1%
constexpr size_t spare_finalists = 3;       // refining may change the order
constexpr size_t searched_finalists = 2;    // that also try schedule = "auto"
constexpr double least_search_gain = 0.005;
constexpr int most_interleaved_pieces = 4;
constexpr double sketch_error = 1.1;           // a sketch may be this much slower than its layout
constexpr int64_t search_effort = 6'000'000;   // in forwards timed, so that no clock decides
constexpr int64_t effort_for_each_layer = 20;  // of splitting a model
constexpr unsigned counts_an_octave = 32;      // of devices, when looking for the fewest

int most_stages(const ModelSpec& model) { return std::min(model.blocks() + 2, max_stages); }

/// What `--set` fixes of a shape.
struct ShapePins {
  explicit ShapePins(const Topology& topology) {
    const Topology::Pipeline& pipeline = topology.pipeline;
    if (is_pinned(topology, "pipeline.stages")) stages = pipeline.stages;
    if (is_pinned(topology, "parallel.replicas")) replicas = topology.parallel.replicas;
    if (is_pinned(topology, "pipeline.chunks")) chunks = pipeline.chunks;
    by_size = is_pinned(topology, "pipeline.microbatch_size");
    if (is_pinned(topology, "pipeline.virtual_stages")) virtual_stages = pipeline.virtual_stages;
    if (is_pinned(topology, "pipeline.schedule")) schedule = pipeline.schedule;
    barrier = is_pinned(topology, "pipeline.barrier");
  }

  std::optional<int> stages;
  std::optional<int> replicas;
  std::optional<int> chunks;
  bool by_size = false;  // microbatch_size decides the chunks
  std::optional<int> virtual_stages;
  std::optional<std::string> schedule;
  bool barrier = false;  // whether that is given
};

int most_chunks(const Topology& topology, const ShapePins& pins, int replicas, int pieces) {
  if (pins.chunks) return *pins.chunks;
  if (pins.by_size) return static_cast<int>(chunks_of_size(topology, replicas));
  return static_cast<int>(std::clamp<int64_t>(
      std::min(replica_samples(topology, replicas), most_forwards / pieces), 1, max_chunks));
}

/// Microbatches of 1, 2, 4, ... samples, or of the next size up that divides the batch.
std::set<int> chunk_choices(const Topology& topology, const ShapePins& pins, const Extent& most) {
  const int64_t samples = replica_samples(topology, most.replicas);
  std::set<int> choices = {most.chunks};
  for (int chunks = most.chunks / 2; chunks >= 1 && !pins.chunks && !pins.by_size; chunks /= 2) {
    while (samples % chunks != 0) --chunks;
    choices.insert(chunks);
  }
  return choices;
}

/// Each way to fill `ranks` with stages and replicas of the fitter's tensor x context groups, with
/// the most chunks.
std::vector<Extent> extents(const ShapeFitter& fitter, const ModelSpec& model,
                            const ShapePins& pins, int ranks) {
  const Topology& topology = fitter.topology();
  const Topology::Parallel& parallel = topology.parallel;
  const int groups = ranks / (parallel.tensor * parallel.sequence);
  std::vector<Extent> found;
  for (int stages = 1; stages <= std::min(groups, most_stages(model)); ++stages) {
    if (groups % stages != 0) continue;
    const int replicas = groups / stages;
    if (stages != pins.stages.value_or(stages)) continue;
    if (replicas != pins.replicas.value_or(replicas)) continue;
    if (replicas % parallel.zero_group.value_or(parallel.expert) != 0) continue;
    if (replicas == parallel.zero_group && !is_pinned(topology, "parallel.zero_group")) continue;
    const bool shards_nothing = parallel.zero > 0 && replicas * parallel.sequence == 1;
    if (shards_nothing && !is_pinned(topology, "parallel.zero")) continue;
    found.push_back({stages, replicas, most_chunks(topology, pins, replicas, stages)});
  }
  return found;
}

/// The extent under each schedule and number of pieces that is worth trying, with the most chunks.
/// None holds less than the first.
std::vector<Shape> shapes_of(const Topology& topology, const ModelSpec& model,
                             const ShapePins& pins, const Extent& extent) {
  std::vector<Shape> shapes;
  for (const FixedSchedule& schedule : fixed_schedules()) {
    // The search for "auto" starts from the layouts of the fixed schedules.
    if (pins.schedule.value_or("auto") != "auto") {
      if (schedule.name != pins.schedule) continue;
    } else if (schedule.name == "gpipe" || (extent.stages == 1 && !shapes.empty())) {
      continue;  // GPipe is never faster or smaller than 1F1B, and one stage has no bubble to fill.
    }
    // Without exchanges to hide, dualpipev is zbv with a larger bubble.
    if (schedule.overlaps && topology.parallel.expert == 1 && schedule.name != pins.schedule)
      continue;
    const int most_pieces = schedule.name == "gpipe" ? 1 : most_interleaved_pieces;
    for (int each = pins.virtual_stages.value_or(schedule.default_virtual_stages);
         each <= pins.virtual_stages.value_or(most_pieces); ++each) {
      const int pieces = extent.stages * each;
      if (!schedule.takes(each) || pieces > model.blocks() + 2) continue;
      const int chunks = most_chunks(topology, pins, extent.replicas, pieces);
      if (chunks > max_chunks || int64_t{pieces} * chunks > max_schedule_forwards) continue;
      shapes.push_back({{extent.stages, extent.replicas, chunks}, schedule.name, each});
    }
  }
  return shapes;
}

double offloaded(const Topology::Parallel& parallel) {
  return parallel.offload.optimizer + parallel.offload.parameters;
}

/// Of layouts that are about as fast, the plainest wins.
double handicap(const Topology::Parallel& parallel) {
  return 1 +
         0.002 * (parallel.zero + (parallel.zero_group ? 1 : 0) + (parallel.expert > 1 ? 1 : 0)) +
         0.01 * offloaded(parallel);
}

struct Candidate {
  const ShapeFitter* fitter = nullptr;
  Shape shape;
  double sketched = 0;   // seconds, with the handicap
  bool leanest = false;  // no other schedule or chunks hold less

  auto kind() const {
    const Topology::Parallel& parallel = fitter->topology().parallel;
    return std::tuple(shape.stages, parallel.tensor, parallel.sequence, parallel.expert,
                      shape.schedule);
  }
};

void add_candidates(const ShapeFitter& fitter, const ModelSpec& model, const ShapePins& pins,
                    const Extent& leanest, std::vector<Candidate>& candidates) {
  const Topology& topology = fitter.topology();
  std::map<int, std::optional<Sketch>> sketches = {{leanest.chunks, fitter.sketch(leanest)}};
  if (!sketches.begin()->second) return;
  const std::vector<Shape> shapes = shapes_of(topology, model, pins, leanest);
  for (const Shape& most : shapes) {
    const FixedSchedule& schedule =
        *std::ranges::find(fixed_schedules(), most.schedule, &FixedSchedule::name);
    const bool splits = !fuses_backward(schedule.generate(1, 1, schedule.default_virtual_stages));
    for (const int chunks : chunk_choices(topology, pins, most)) {
      Shape shape = most;
      shape.chunks = chunks;
      if (!sketches.contains(chunks)) sketches.emplace(chunks, fitter.sketch(shape));
      if (const std::optional<Sketch>& sketch = sketches.at(chunks)) {
        candidates.push_back(
            {&fitter, shape,
             handicap(topology.parallel) * sketch->seconds(splits, shape.virtual_stages),
             &most == &shapes.front() && chunks == most.chunks});
      }
    }
  }
}

struct Finalist {
  const Candidate* candidate = nullptr;
  Layout layout;
};

/// The fastest layouts, one of each kind. Candidates are tried in the order of their sketches,
/// until none can enter or the effort is spent.
std::vector<Finalist> finalists(const std::vector<Candidate>& candidates, const ModelSpec& model,
                                size_t count) {
  std::multimap<double, Finalist> best;
  int64_t effort = 0;
  for (const Candidate& candidate : candidates) {
    if (effort > search_effort && !best.empty()) break;
    if (effort > search_effort && !candidate.leanest) continue;
    const auto rival = std::ranges::find_if(best, [&](const auto& entry) {
      return entry.second.candidate->kind() == candidate.kind();
    });
    double to_beat = std::numeric_limits<double>::infinity();
    if (best.size() == count) to_beat = best.rbegin()->first;
    if (candidate.sketched > sketch_error * to_beat) break;
    if (rival != best.end()) to_beat = rival->first;
    if (candidate.sketched > sketch_error * to_beat) continue;

    const auto& [fitter, shape, sketched, leanest] = candidate;
    const double factor = handicap(fitter->topology().parallel);
    effort += effort_for_each_layer * std::ssize(model.layers);
    const std::optional<double> bound = fitter->least_seconds(shape);
    if (!bound || factor * *bound >= to_beat) continue;
    effort += int64_t{shape.stages} * shape.virtual_stages * shape.chunks;
    std::optional<Layout> layout = fitter->fit(shape);
    if (!layout) continue;
    const double seconds = factor * fitter->seconds(*layout);
    if (seconds >= to_beat) continue;
    if (rival != best.end()) best.erase(rival);
    best.emplace(seconds, Finalist{&candidate, std::move(*layout)});
    if (best.size() > count) best.erase(std::prev(best.end()));
  }
  std::vector<Finalist> found;
  found.reserve(best.size());
  for (auto& entry : best) found.push_back(std::move(entry.second));
  return found;
}

/// The fastest plan without a barrier among the schedules for the extent of `given`.
std::optional<Plan> plan_without_barrier(const ShapeFitter& with_barrier, const ModelSpec& model,
                                         const ShapePins& pins, const Layout& given) {
  const ShapeFitter fitter = with_barrier.without_barrier();
  std::optional<Layout> best;
  double shortest = std::numeric_limits<double>::infinity();
  for (Shape shape : shapes_of(fitter.topology(), model, pins, extent_of(given))) {
    const bool same = shape.schedule == given.schedule.name &&
                      shape.stages * shape.virtual_stages == given.schedule.pieces();
    if (!same && !shape.schedule.starts_with("zb")) continue;  // only these end early enough
    shape.chunks = std::min(shape.chunks, given.schedule.chunks);
    std::optional<Layout> layout = fitter.fit(shape);
    if (const double seconds = layout ? fitter.seconds(*layout) : shortest; seconds < shortest) {
      shortest = seconds;
      best = std::move(layout);
    }
  }
  return best ? fitter.plan(*best, pins.schedule.value_or(best->schedule.name)) : std::nullopt;
}

std::vector<Plan> best_among(const std::vector<const ShapeFitter*>& fitters, const ModelSpec& model,
                             const ShapePins& pins, int ranks, size_t count) {
  std::vector<Candidate> candidates;
  for (const ShapeFitter* fitter : fitters) {
    for (const Extent& extent : extents(*fitter, model, pins, ranks)) {
      add_candidates(*fitter, model, pins, extent, candidates);
    }
  }
  std::ranges::stable_sort(candidates, {}, &Candidate::sketched);

  std::multimap<double, std::pair<const ShapeFitter*, Plan>> fixed;
  for (const auto& [candidate, layout] : finalists(candidates, model, count + spare_finalists)) {
    const ShapeFitter* fitter = candidate->fitter;
    if (auto plan =
            fitter->plan(fitter->refined(layout), pins.schedule.value_or(layout.schedule.name))) {
      const double seconds = plan->step.seconds();
      fixed.emplace(seconds, std::pair(fitter, std::move(*plan)));
    }
  }

  // Each of these two costs memory or a search, so it comes first only where it gains.
  std::vector<Plan> plans;
  const auto offer = [&](std::optional<Plan> plan) {
    const double to_beat = plans.empty() ? fixed.begin()->first : plans.front().step.seconds();
    if (!plan || plan->step.seconds() >= to_beat * (1 - least_search_gain)) return;
    if (!plans.empty() && plans.front().layout.barrier == plan->layout.barrier)
      plans.erase(plans.begin());
    plans.insert(plans.begin(), std::move(*plan));
  };
  for (const auto& [fitter, given] :
       fixed | std::views::values | std::views::take(pins.schedule ? 0 : searched_finalists)) {
    offer(fitter->plan(given.layout, "auto"));
  }
  for (const auto& [fitter, given] :
       fixed | std::views::values | std::views::take(pins.barrier ? 0 : searched_finalists)) {
    if (given.layout.stages() > 1) offer(plan_without_barrier(*fitter, model, pins, given.layout));
  }
  for (auto& entry : fixed) plans.push_back(std::move(entry.second.second));
  if (plans.size() > count) plans.resize(count);
  return plans;
}

}  // namespace

std::vector<Plan> best_plans(const Topology& topology, const ModelSpec& model,
                             const Cluster& cluster, size_t count) {
  const ShapePins pins(topology);
  // Offload's speed depends on whatever else the node does, so it is the last resort.
  Variants variants(topology, model, cluster);
  std::vector<const ShapeFitter*> resident;
  std::vector<const ShapeFitter*> offloading;
  for (const ShapeFitter* fitter : variants.dividing(cluster.ranks)) {
    (offloaded(fitter->topology().parallel) > 0 ? offloading : resident).push_back(fitter);
  }
  std::vector<Plan> plans = best_among(resident, model, pins, cluster.ranks, count);
  if (plans.empty()) plans = best_among(offloading, model, pins, cluster.ranks, count);
  return plans;
}

bool has_layouts(const Topology& topology, const ModelSpec& model, const Cluster& cluster) {
  const ShapePins pins(topology);
  Variants variants(topology, model, cluster);
  for (const ShapeFitter* fitter : variants.dividing(cluster.ranks)) {
    for (const Extent& extent : extents(*fitter, model, pins, cluster.ranks)) {
      if (!shapes_of(topology, model, pins, extent).empty()) return true;
    }
  }
  return false;
}

std::optional<Plan> smallest_plan(const Topology& topology, const ModelSpec& model,
                                  const Cluster& cluster) {
  if (least_rank_bytes(topology, model, cluster) > cluster.rank_bytes) return std::nullopt;
  const ShapePins pins(topology);
  Variants variants(topology, model, cluster);
  for (int ranks = 1; ranks <= max_workers;
       ranks += std::max<int>(1, std::bit_floor<unsigned>(ranks) / counts_an_octave)) {
    for (const ShapeFitter* fitter : variants.dividing(ranks)) {
      for (const Extent& extent : extents(*fitter, model, pins, ranks)) {
        if (!fitter->sketch(extent)) continue;
        const std::vector<Shape> shapes = shapes_of(topology, model, pins, extent);
        if (shapes.empty() || !fitter->least_seconds(shapes.front())) continue;
        const std::optional<Layout> layout = fitter->fit(shapes.front());
        if (!layout) continue;
        auto plan = fitter->plan(*layout, pins.schedule.value_or(layout->schedule.name));
        if (plan) return plan;
      }
    }
  }
  return std::nullopt;
}

double least_rank_bytes(const Topology& topology, const ModelSpec& model, const Cluster& cluster) {
  Topology one_sample = topology;
  one_sample.train.batch_size = 1;
  Variants variants(one_sample, model, cluster);
  double least = std::numeric_limits<double>::infinity();
  for (const ShapeFitter* fitter : variants.dividing(0)) {
    const Topology::Parallel& parallel = fitter->topology().parallel;
    const int groups = max_workers / (parallel.tensor * parallel.sequence);
    if (groups < parallel.expert) continue;
    // One block a stage, and as many replicas as the limit on workers leaves.
    const int stages = std::min(most_stages(model), groups / parallel.expert);
    const int replicas = groups / stages / parallel.expert * parallel.expert;
    Layout layout = layout_frame(parallel, 1, parallel.zero_group.value_or(replicas));
    layout.schedule = make_schedule("1f1b", {.stages = stages});
    set_blocks(layout, even_split(model.blocks(), stages), true);
    const MemoryModel& memory = fitter->memory();
    const double bytes = std::ranges::max(memory.stages(layout), {}, &WorkerMemory::total).total();
    // It is a lower bound, so it counts no links.
    least = std::min(least, bytes + memory.overhead_bytes(Layout(), 1, bytes));
  }
  return least + (cluster.hardware.accelerator ? 0 : process_bytes);
}

}  // namespace actorpp
