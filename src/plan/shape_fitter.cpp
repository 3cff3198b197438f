#include "plan/shape_fitter.hpp"

#include <algorithm>
#include <cmath>

#include "plan/devices.hpp"
#include "plan/resolve.hpp"
#include "plan/split.hpp"

namespace actorpp {
namespace {

constexpr double never = std::numeric_limits<double>::infinity();
constexpr size_t dead_ends_a_shape = 500;  // there are hundreds of shapes

}  // namespace

ShapeFitter::ShapeFitter(const Topology& topology, const ModelSpec& model, const Cluster& cluster)
    : topology_(topology),
      model_(model),
      cluster_(cluster),
      memory_(topology, model, cluster.hardware.accelerator),
      worker_bytes_(cluster.rank_bytes - process_bytes) {}

Costs ShapeFitter::costs(int replicas, int chunks) const {
  Costs costs = estimate_costs(topology_, model_, cluster_.hardware,
                               microbatch_samples(topology_, replicas, chunks));
  costs.concurrent_workers = cluster_.concurrent_workers;
  return costs;
}

double ShapeFitter::seconds(const Layout& layout) const {
  return predict_step(model_, layout, costs(layout.replicas, layout.schedule.chunks)).seconds();
}

std::optional<double> ShapeFitter::least_seconds(const Shape& shape) const {
  // With no actions, nothing is in flight.
  const Layout idle{
      .replicas = shape.replicas,
      .schedule = {.chunks = shape.chunks,
                   .stage_of_piece =
                       piece_placements(shape.schedule, shape.stages, shape.virtual_stages).front(),
                   .actions = std::vector<std::vector<Action>>(shape.stages)}};
  PartitionProblem problem = split_problem(model_, idle.schedule.stage_of_piece,
                                           costs(shape.replicas, shape.chunks), false);
  limit_memory(problem, topology_, model_, memory_, idle, true, worker_bytes_);
  const std::optional<std::vector<int>> blocks = partition(problem, dead_ends_a_shape);
  if (!blocks) return std::nullopt;
  return shape.chunks * bottleneck_seconds(problem, *blocks).value();
}

double ShapeFitter::fitted_seconds(Layout& layout, std::vector<int> blocks,
                                   const Costs& costs) const {
  layout.blocks = std::move(blocks);
  if (!memory_.fit_recompute(layout, worker_bytes_)) return never;
  return predict_step(model_, layout, costs).seconds();
}

std::optional<Layout> ShapeFitter::fit(const Shape& shape) const {
  Layout layout{
      .ranks = shape.stages * shape.replicas,
      .replicas = shape.replicas,
      .schedule = make_schedule(shape.schedule, {.stages = shape.stages,
                                                 .chunks = shape.chunks,
                                                 .virtual_stages = shape.virtual_stages})};
  const Costs costs = this->costs(shape.replicas, shape.chunks);
  std::optional<Layout> best;
  double shortest = never;
  // Memory can be saved by moving blocks or by recomputing them: try each alone.
  for (const bool recomputed : {false, true}) {
    PartitionProblem problem = split_problem(model_, layout.schedule.stage_of_piece, costs, false);
    limit_memory(problem, topology_, model_, memory_, layout, recomputed, worker_bytes_);
    const std::optional<std::vector<int>> blocks = partition(problem, dead_ends_a_shape);
    if (!blocks || *blocks == layout.blocks) continue;
    if (const double time = fitted_seconds(layout, *blocks, costs); time < shortest) {
      shortest = time;
      best = layout;
    }
  }
  return best;
}

Layout ShapeFitter::refined(Layout layout) const {
  const Costs costs = this->costs(layout.replicas, layout.schedule.chunks);
  const auto seconds = [&](const std::vector<int>& blocks) {
    return fitted_seconds(layout, blocks, costs);
  };
  seconds(refine_split(layout.blocks, least_blocks(layout.schedule.pieces(), false),
                       layout.schedule, seconds));
  return layout;
}

std::optional<Plan> ShapeFitter::plan(const Layout& layout, const std::string& schedule) const {
  Topology topology = topology_;
  const bool cuda = asks_for_accelerators(topology);
  topology.pipeline = {.stages = layout.stages(),
                       .chunks = layout.schedule.chunks,
                       .schedule = schedule,
                       .virtual_stages = layout.schedule.pieces() / layout.stages(),
                       .layers = layout.blocks,
                       .device = cuda ? "cuda" : topology.pipeline.device};
  if (std::ranges::max(layout.recompute) > 0) topology.pipeline.recompute = layout.recompute;
  topology.parallel.replicas = layout.replicas;

  Layout resolved = resolve_layout(topology, model_, layout.ranks);
  const double peak_bytes = std::ranges::max(memory_.ranks(resolved));
  if (peak_bytes > cluster_.rank_bytes) return std::nullopt;
  StepTime step = predict_step(model_, resolved, costs(layout.replicas, layout.schedule.chunks));
  return Plan{std::move(topology), std::move(resolved), std::move(step), peak_bytes};
}

}  // namespace actorpp
