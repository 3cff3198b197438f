#include "plan/resolve/resolve.hpp"

#include <algorithm>

#include "cost/costs.hpp"
#include "cost/step_time.hpp"
#include "cost/traffic.hpp"
#include "cost/worker_parts.hpp"
#include "plan/resolve/axes.hpp"
#include "plan/resolve/devices.hpp"
#include "plan/resolve/given_split.hpp"
#include "plan/resolve/split.hpp"
#include "schedule/fixed.hpp"

namespace actorpp {
namespace {

constexpr int chunks_a_stage = 4;

int resolve_chunks(const Topology& topology, int replicas) {
  const Topology::Pipeline& pipeline = topology.pipeline;
  if (pipeline.chunks) return *pipeline.chunks;
  if (pipeline.microbatch_size) {
    const int64_t chunks = chunks_of_size(topology, replicas);
    if (chunks <= max_chunks) return static_cast<int>(chunks);
    topology.refuse("pipeline.microbatch_size",
                    fmt::format("{} makes {} microbatches a step, and the limit is {}; raise it",
                                *pipeline.microbatch_size, chunks, max_chunks));
  }
  if (is_schedule_file(pipeline.schedule)) {
    return blaming(topology, "pipeline.schedule",
                   [&] { return read_schedule_csv(pipeline.schedule).chunks; });
  }
  return static_cast<int>(std::clamp<int64_t>(topology.train.batch_size / replicas, 1,
                                              chunks_a_stage * pipeline.stages));
}

/// The schedule's placements that the model and the topology's lists allow; at least one.
std::vector<std::vector<int>> usable_placements(const Topology& topology, const ModelSpec& model,
                                                int chunks) {
  const Topology::Pipeline& pipeline = topology.pipeline;
  std::optional<int> virtual_stages = pipeline.virtual_stages;
  const auto* counts = std::get_if<std::vector<int>>(&pipeline.layers);
  if (!virtual_stages && pipeline.schedule == "auto" && counts != nullptr) {
    virtual_stages = std::max(1, static_cast<int>(counts->size()) / pipeline.stages);
  }
  const auto place = [&] {
    return piece_placements(pipeline.schedule, pipeline.stages, virtual_stages);
  };
  const bool is_named = std::ranges::count(schedule_names(), pipeline.schedule) > 0;
  auto placements = blaming(
      topology,
      is_named && pipeline.virtual_stages ? "pipeline.virtual_stages" : "pipeline.schedule", place);

  std::optional<Objection> first_objection;
  std::erase_if(placements, [&](const std::vector<int>& placement) {
    auto objection = object_to_pieces(topology, model, std::ssize(placement), chunks);
    if (!objection && !pipeline.ordinals.empty() && std::ssize(placement) > pipeline.stages &&
        placement != looped_placement(pipeline.stages, 2)) {
      objection = {"pipeline.schedule",
                   R"(its pieces are not where pipeline.device_map puts them; use "interleaved")"};
    }
    if (!first_objection) first_objection = objection;
    return objection.has_value();
  });
  if (placements.empty()) topology.refuse(first_objection->key, first_objection->problem);
  return placements;
}

/// What the busiest stage spends on starting actions and on handling messages. It is the price of
/// more pieces, which on a small model outweighs their smaller bubble.
double handling_seconds(const Schedule& schedule) {
  constexpr double seconds_each = 20e-6;
  int64_t most = 0;
  for (int stage = 0; stage < schedule.stages(); ++stage) {
    int64_t count = 0;
    for (const Action& action : schedule.actions[stage]) {
      const auto is_elsewhere = [&](int piece) {
        return piece >= 0 && schedule.stage_of_piece[piece] != stage ? 1 : 0;
      };
      count += 1 + is_elsewhere(input_piece(action, schedule.pieces())) +
               is_elsewhere(output_piece(action, schedule.pieces()));
    }
    most = std::max(most, count);
  }
  return seconds_each * static_cast<double>(most);
}

/// Lays a worker's part out on each placement, from one set of estimated costs.
class Resolver {
 public:
  Resolver(const Topology& topology, const ModelSpec& model, Layout frame, int chunks)
      : topology_(topology),
        model_(model),
        frame_(std::move(frame)),
        chunks_(chunks),
        costs_(layout_costs(topology, model, assumed_hardware(topology),
                            {topology.pipeline.stages, frame_.replicas, chunks})) {}

  Layout fastest(const std::vector<std::vector<int>>& placements) const {
    std::optional<Layout> best;
    for (const std::vector<int>& placement : placements) keep_faster(best, split(placement));
    // Repeat the choice with the split fixed, so that resolved.toml resolves to the same layout.
    const std::vector<int> blocks = best->blocks;
    if (placements.size() > 1 && is_split_by_cost(topology_)) {
      best.reset();
      for (const std::vector<int>& placement : placements) {
        if (placement.size() == blocks.size()) keep_faster(best, scheduled(placement, blocks));
      }
    }
    return std::move(*best);
  }

 private:
  double seconds(const Layout& layout) const {
    return predict_step(model_, layout, costs_).seconds();
  }

  void keep_faster(std::optional<Layout>& best, Layout layout) const {
    const auto total = [&](const Layout& one) {
      return seconds(one) + handling_seconds(one.schedule);
    };
    if (!best || total(layout) < total(*best)) best = std::move(layout);
  }

  Layout scheduled(const std::vector<int>& placement, std::vector<int> blocks) const {
    const Topology::Pipeline& pipeline = topology_.pipeline;
    Layout layout = frame_;
    layout.schedule.stage_of_piece = placement;
    set_blocks(layout, std::move(blocks), pipeline.recompute);
    ScheduleRequest request{.stages = pipeline.stages,
                            .chunks = chunks_,
                            .virtual_stages = pipeline.virtual_stages,
                            .costs = piece_costs(model_, layout, costs_),
                            .stage_of_piece = placement,
                            .barrier = pipeline.barrier};
    if (pipeline.schedule == "auto") request.virtual_stages = placement.size() / pipeline.stages;
    layout.schedule = blaming(topology_, "pipeline.schedule",
                              [&] { return make_schedule(pipeline.schedule, request); });
    if (layout.schedule.stage_of_piece != placement) {
      topology_.refuse("pipeline.schedule",
                       "its placement changes with the chunks or the costs; make it depend on "
                       "stages and virtual_stages alone");
    }
    return layout;
  }

  Layout split(const std::vector<int>& placement) const {
    const Recompute& recompute = topology_.pipeline.recompute;
    const int pieces = static_cast<int>(placement.size());
    if (!is_split_by_cost(topology_))
      return scheduled(placement, given_split(topology_, model_, pieces));

    Layout layout = scheduled(
        placement, partition(split_problem(model_, placement, costs_, recompute)).value());
    const std::vector<int> balanced = layout.blocks;
    std::vector<int> refined = refine_split(balanced, least_blocks(pieces, recompute),
                                            layout.schedule, [&](const std::vector<int>& blocks) {
                                              set_blocks(layout, blocks, recompute);
                                              return seconds(layout);
                                            });
    if (refined != balanced) return scheduled(placement, std::move(refined));
    set_blocks(layout, balanced, recompute);
    return layout;
  }

  const Topology& topology_;
  const ModelSpec& model_;
  Layout frame_;  // all but the schedule and the split
  int chunks_;
  Costs costs_;
};

}  // namespace

Layout resolve_layout(const Topology& given, const ModelSpec& model, int ranks) {
  const Topology topology = with_map_on_both_stacks(given, model);
  check_axes(topology, model);
  Layout frame = layout_frame(topology.parallel, ranks, resolve_replicas(topology, ranks));
  frame.barrier = topology.pipeline.barrier;
  frame.devices = resolve_devices(topology, frame.replicas);
  const int chunks = resolve_chunks(topology, frame.replicas);
  const auto placements = usable_placements(topology, model, chunks);
  const WorkerParts parts(model, topology.parallel);
  return Resolver(topology, parts.busiest(), std::move(frame), chunks).fastest(placements);
}

Topology with_layout(Topology topology, const Layout& layout) {
  const bool accelerators = on_accelerators(layout.devices);
  if (!topology.supervisor.rebalance) {
    topology.supervisor.rebalance =
        is_split_by_cost(topology) && !accelerators && !topology.fp8.communication;
  }
  topology.parallel.replicas = layout.replicas;

  Topology::Pipeline& pipeline = topology.pipeline;
  pipeline.stages = layout.stages();
  pipeline.chunks = layout.schedule.chunks;
  pipeline.microbatch_size.reset();
  const bool on_both_stacks =
      !pipeline.ordinals.empty() && layout.schedule.pieces() > layout.stages();
  if (on_both_stacks && !is_schedule_file(pipeline.schedule))
    pipeline.schedule = layout.schedule.name;
  // A file may give its stages unequal numbers of pieces.
  if (layout.schedule.pieces() % layout.stages() == 0) {
    pipeline.virtual_stages = layout.schedule.pieces() / layout.stages();
  }
  pipeline.layers = layout.blocks;
  // `true` and `false` stay, as they still hold after blocks have moved.
  const bool* all = std::get_if<bool>(&pipeline.recompute);
  if (all == nullptr ||
      layout.recompute != (*all ? layout.blocks : std::vector<int>(layout.blocks.size())))
    pipeline.recompute = layout.recompute;
  if (pipeline.devices.empty() || !accelerators) pipeline.device = accelerators ? "cuda" : "cpu";
  return topology;
}

}  // namespace actorpp
