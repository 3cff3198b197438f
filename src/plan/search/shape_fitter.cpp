#include "plan/search/shape_fitter.hpp"

#include <algorithm>

#include "plan/resolve/devices.hpp"
#include "plan/resolve/offload.hpp"
#include "plan/resolve/resolve.hpp"
#include "plan/resolve/split.hpp"
#include "plan/search/pins.hpp"

namespace actorpp {
namespace {

constexpr double never = std::numeric_limits<double>::infinity();
constexpr size_t dead_ends_a_shape = 500;  // there are hundreds of shapes

}  // namespace

ShapeFitter::ShapeFitter(Topology topology, const ModelSpec& model, const WorkerParts& parts,
                         const Cluster& cluster)
    : topology_(std::move(topology)),
      model_(model),
      cluster_(cluster),
      memory_(topology_, parts, cluster.hardware.accelerator) {
  const bool* recompute = std::get_if<bool>(&topology_.pipeline.recompute);
  if (recompute != nullptr && is_pinned(topology_, "pipeline.recompute")) {
    pinned_recompute_ = *recompute;
  }
  const Hardware& hardware = cluster.hardware;
  const Topology::Offload& offload = topology_.parallel.offload;
  if (hardware.host_memory_bytes && offload.optimizer + offload.parameters > 0) {
    host_bytes_ = static_cast<double>(*hardware.host_memory_bytes) / hardware.devices_per_node;
  }
}

ShapeFitter ShapeFitter::without_barrier() const {
  Topology topology = topology_;
  topology.pipeline.barrier = false;
  return {std::move(topology), model_, memory_.parts(), cluster_};
}

Layout ShapeFitter::frame(const Extent& extent) const {
  Layout layout = layout_frame(topology_.parallel, 1, extent.replicas);
  layout.ranks = extent.stages * layout.pipeline_groups();
  layout.barrier = topology_.pipeline.barrier;
  return layout;
}

double ShapeFitter::worker_bytes(const Extent& extent) const {
  return memory_.tensor_room(frame(extent), extent.stages, cluster_.rank_bytes);
}

Costs ShapeFitter::costs_of(const Topology& topology, const Extent& extent) const {
  Costs costs = layout_costs(topology, part(), cluster_.hardware, extent);
  costs.concurrent_workers = cluster_.concurrent_workers;
  return costs;
}

double ShapeFitter::seconds(const Layout& layout) const {
  return predict_step(part(), layout, costs(extent_of(layout))).seconds();
}

std::optional<Sketch> ShapeFitter::sketch(const Extent& extent) const {
  Sketch sketch(topology_, memory_, frame(extent), extent);
  if (!sketch.may_fit(worker_bytes(extent), host_bytes_)) return std::nullopt;
  sketch.price(costs(extent), worker_bytes(extent));
  return sketch;
}

std::optional<double> ShapeFitter::least_seconds(const Shape& shape) const {
  // With no actions, nothing is in flight.
  Layout idle = frame(shape);
  idle.schedule = {
      .chunks = shape.chunks,
      .stage_of_piece =
          piece_placements(std::string(shape.schedule), shape.stages, shape.virtual_stages).front(),
      .actions = std::vector<std::vector<Action>>(shape.stages)};
  PartitionProblem problem =
      split_problem(part(), idle.schedule.stage_of_piece, costs(shape), false);
  limit_memory(problem, topology_, memory_, idle, true, worker_bytes(shape));
  const std::optional<std::vector<int>> blocks = partition(problem, dead_ends_a_shape);
  if (!blocks) return std::nullopt;
  return shape.chunks * bottleneck_seconds(problem, *blocks).value();
}

double ShapeFitter::fitted_seconds(Layout& layout, std::vector<int> blocks,
                                   const Costs& costs) const {
  layout.blocks = std::move(blocks);
  if (!memory_.fit_recompute(layout, worker_bytes(extent_of(layout)), host_bytes_)) return never;
  if (pinned_recompute_ == false && std::ranges::max(layout.recompute) > 0) return never;
  if (pinned_recompute_ == true) layout.recompute = layout.blocks;
  return predict_step(part(), layout, costs).seconds();
}

std::optional<Layout> ShapeFitter::fit(const Shape& shape) const {
  Layout layout = frame(shape);
  layout.schedule = make_schedule(
      std::string(shape.schedule),
      {.stages = shape.stages, .chunks = shape.chunks, .virtual_stages = shape.virtual_stages});
  const Costs costs = this->costs(shape);
  std::optional<Layout> best;
  double shortest = never;
  // Memory can be saved by moving blocks or by recomputing them: try each alone.
  for (const bool recomputed : {false, true}) {
    PartitionProblem problem = split_problem(part(), layout.schedule.stage_of_piece, costs, false);
    limit_memory(problem, topology_, memory_, layout, recomputed, worker_bytes(shape));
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
  const Costs costs = this->costs(extent_of(layout));
  const auto seconds = [&](const std::vector<int>& blocks) {
    return fitted_seconds(layout, blocks, costs);
  };
  seconds(refine_split(layout.blocks, least_blocks(layout.schedule.pieces(), false),
                       layout.schedule, seconds));
  return layout;
}

std::optional<Plan> ShapeFitter::plan(const Layout& layout, const std::string& schedule) const {
  Topology topology = topology_;
  // The plan drops the device map, but keeps the kind of device.
  const bool on_cpu = !topology.pipeline.devices.empty() || topology.pipeline.device == "cpu";
  const char* device = asks_for_accelerators(topology) ? "cuda" : on_cpu ? "cpu" : "auto";
  topology.pipeline = {.stages = layout.stages(),
                       .chunks = layout.schedule.chunks,
                       .schedule = schedule,
                       .virtual_stages = layout.schedule.pieces() / layout.stages(),
                       .layers = layout.blocks,
                       .device = device,
                       .hardware = topology.pipeline.hardware,
                       .barrier = layout.barrier};
  if (std::ranges::max(layout.recompute) > 0) topology.pipeline.recompute = layout.recompute;
  if (pinned_recompute_) topology.pipeline.recompute = *pinned_recompute_;
  if (is_pinned(topology_, "pipeline.microbatch_size")) {
    topology.pipeline.chunks.reset();
    topology.pipeline.microbatch_size = topology_.pipeline.microbatch_size;
  }
  topology.parallel.replicas = layout.replicas;

  Layout resolved = resolve_layout(topology, model_, layout.ranks);
  if (topology.parallel.auto_offload) {
    topology.parallel.offload =
        OffloadFitter(topology, memory_.parts(), resolved, assumed_devices(topology, resolved))
            .fit(cluster_.rank_bytes);
  }
  const MemoryModel memory(topology, memory_.parts(), cluster_.hardware.accelerator);
  const Costs priced = costs_of(topology, extent_of(layout));
  const double peak_bytes = std::ranges::max(memory.ranks(resolved));
  const double overhead_bytes = memory.overhead_bytes(resolved, resolved.stages(), peak_bytes);
  if (peak_bytes + overhead_bytes > cluster_.rank_bytes) return std::nullopt;
  return Plan{
      .topology = std::move(topology),
      .layout = resolved,
      .step = predict_step(part(), resolved, priced),
      .peak_bytes = peak_bytes,
      .overhead_bytes = overhead_bytes,
      .host_bytes = std::ranges::max(memory.stages(resolved), {}, &WorkerMemory::host).host};
}

}  // namespace actorpp
