#include "sim/simulate.hpp"

#include <numeric>
#include <optional>

#include "actorpp/error.hpp"
#include "base/overloaded.hpp"
#include "protocol/messages.hpp"
#include "schedule/timing.hpp"
#include "sim/virtual_cluster.hpp"

namespace actorpp {
namespace {

using namespace protocol;

/// Stands for a gradient by its number of elements.
struct ElementCounts {
  using Tensor = int64_t;
  static Tensor rows(Tensor /*whole*/, Range rows) { return rows.count; }
  static Tensor sum(const std::vector<Tensor>& addends) { return addends.front(); }
  static Tensor concatenate(const std::vector<Tensor>& parts) {
    return std::reduce(parts.begin(), parts.end());
  }
  static void accumulate(Tensor /*into*/, Tensor /*other*/, ReduceOp /*op*/) {}
  static void copy(Tensor /*to*/, Tensor /*from*/) {}
};

/// Work that takes its time and computes nothing.
class TimedWork final : public VirtualWork {
 public:
  TimedWork(const Placement& placement, const StepCosts& costs)
      : placement_(placement),
        layout_(placement.layout()),
        costs_(costs),
        recorder_(layout_.schedule, costs.pieces, KeepSpans::Yes),
        elapsed_(layout_.workers()),
        actions_done_(layout_.workers()) {}

  double run(VirtualCluster& cluster, int worker, Task& task) override {
    const StageMachine& machine = cluster.stage(worker);
    const Address self{Role::Stage, worker};
    double seconds = 0;
    std::visit(
        Overloaded{[&](const Begin&) {
                     if (std::holds_alternative<Train>(machine.order()) && worker == 0) {
                       step_begin_ = cluster.now();
                     }
                   },
                   [&](const Compute& each) { seconds = compute(each, worker, cluster.now()); },
                   [&](const Send& send) {
                     cluster.send(self, {machine.address_of(send.stage), send.input});
                   },
                   [&](const ReduceGradient& reduce) {
                     const int bucket = reduce.unit.bucket;
                     const int64_t elements = placement_.model().buckets[bucket].elements;
                     const GroupSpec group = gradient_group(placement_, machine.sharding(),
                                                            reduce.group, bucket, reduce.layer);
                     cluster.start<ElementCounts>(worker, group,
                                                  {CollectiveKind::AllReduce, elements,
                                                   split_rows(elements, group.size()), true},
                                                  elapsed_[worker]);
                   },
                   [&](const GradientNorm&) {
                     for (const NormShard& shard : machine.sharding().norm_shards(placement_)) {
                       const int64_t elements =
                           placement_.model().buckets[shard.unit.bucket].elements;
                       seconds += costs_.norm_seconds_per_element * elements / shard.contributors;
                     }
                   },
                   [&](const OptimizerStep&) {
                     const std::vector<double>& by_stage = costs_.update_seconds;
                     seconds = by_stage.empty() ? 0 : by_stage.at(layout_.stage_of(worker));
                   },
                   [&](const Finish&) {
                     cluster.send(self, {{Role::Supervisor}, Done{worker, {.scored = 1}}});
                   },
                   [](const auto&) {}},
        task.instruction);
    return seconds;
  }

  void carry_out(VirtualCluster& /*cluster*/, const Command& command) override {
    const auto* step = std::get_if<StepEvent>(std::get_if<Event>(&command));
    if (step != nullptr) step_seconds_ = step->seconds;
  }

  double travel_seconds(Address from, const Envelope& envelope) const override {
    if (const auto* input = std::get_if<StageInput>(&envelope.message)) {
      const int sender = input->piece + (input->backward ? 1 : -1);
      return transfer_time(layout_.schedule.stage_of_piece, costs_.pieces, sender, input->piece);
    }
    const bool local = rank_of(from, layout_) == rank_of(envelope.to, layout_);
    return local ? 0 : costs_.link_latency_seconds;
  }

  double reduction_seconds(const Envelope& envelope) const override {
    if (!std::holds_alternative<protocol::Shard>(envelope.message) || !envelope.payload) return 0;
    return costs_.link_seconds_per_element * *static_cast<int64_t*>(envelope.payload.get());
  }
  bool reduction_overlaps() const override { return costs_.reduction_overlaps; }

  SimulatedStep result() && {
    if (!step_seconds_) throw RunError("the simulated step never ended");
    return {*step_seconds_, std::move(recorder_).finish()};
  }

 private:
  // An action's whole time goes to its last Compute, so that no rounding moves its end. Reductions
  // that start within it are delayed by the share of the layers before them.
  double compute(const Compute& compute, int worker, double now) {
    const Action& action = compute.action;
    const double seconds = action_seconds(layout_.schedule, layout_.stage_of(worker),
                                          actions_done_[worker], costs_.pieces);
    if (compute.ends) {
      ++actions_done_[worker];
      const double begin = now - step_begin_;
      if (layout_.pipeline_group_of(worker) == 0) {
        recorder_.add(layout_.stage_of(worker), {action, begin, begin + seconds});
      }
      elapsed_[worker] = 0;
      return seconds;
    }
    const int end = placement_.end_layer(action.piece);
    const auto share_from = [&](int64_t first) {
      const std::vector<double>& shares = costs_.layer_shares;
      return shares.empty() ? static_cast<double>(end - first)
                            : std::reduce(shares.begin() + first, shares.begin() + end);
    };
    const double total = share_from(placement_.first_layer(action.piece));
    elapsed_[worker] = total > 0 ? seconds * (share_from(compute.layers.first) / total) : seconds;
    return 0;
  }

  const Placement& placement_;
  const Layout& layout_;
  const StepCosts& costs_;
  TimingRecorder recorder_;
  std::vector<double> elapsed_;       // by worker: of the action that it is in
  std::vector<size_t> actions_done_;  // by worker
  double step_begin_ = 0;
  std::optional<double> step_seconds_;
};

}  // namespace

SimulatedStep simulate_step(const ModelSpec& model, const Layout& layout, const StepCosts& costs) {
  Topology topology;
  topology.train.steps = 1;
  topology.checkpoint.every = 0;
  topology.output.export_model = false;
  Layout unsharded = layout;  // the costs stand for what ZeRO changes
  unsharded.zero = 0;
  const auto placement = std::make_shared<const Placement>(model, unsharded);
  TimedWork work(*placement, costs);
  VirtualCluster cluster(topology, placement, {}, work);
  while (cluster.advance()) {
  }
  return std::move(work).result();
}

Timing simulate(const Schedule& schedule, const std::vector<PieceCost>& costs) {
  verify(schedule);
  ModelSpec model;
  model.layers.resize(schedule.pieces() + 2);
  model.layers.front().kind = LayerKind::Embedding;
  model.layers.back().kind = LayerKind::Head;
  const Layout layout{.ranks = schedule.stages(),
                      .schedule = schedule,
                      .blocks = std::vector<int>(schedule.pieces(), 1)};
  return simulate_step(model, layout, {costs}).pipeline;
}

Timing simulate_without_barrier(const Schedule& schedule, const std::vector<PieceCost>& costs) {
  Timing timing = simulate(schedule, costs);
  set_period(timing, steady_period(schedule, costs));
  return timing;
}

}  // namespace actorpp
