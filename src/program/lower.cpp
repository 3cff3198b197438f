#include "program/lower.hpp"

#include <algorithm>
#include <deque>
#include <map>
#include <set>
#include <utility>

#include "schedule/timing.hpp"

namespace actorpp {
namespace {

class Lowering {
 public:
  Lowering(const Placement& placement, const Sharding& sharding, Backend backend, Stale stale)
      : placement_(placement),
        sharding_(sharding),
        model_(placement.part_of(sharding.worker())),
        stage_(placement.layout().stage_of(sharding.worker())),
        by_mesh_groups_(backend != Backend::Messages) {
    for (const int bucket : placement.buckets_of(stage_)) {
      const ShardLayout& layout = sharding.of(bucket);
      if (stale == Stale::None || layout.zero == 0 || layout.zero == 3) continue;
      if (stale == Stale::Trained && !model_.buckets[bucket].trainable) continue;
      for (int unit = 0; unit < layout.unit_count(); ++unit) stale_.insert({bucket, unit});
    }
  }

  void add(const Program& instructions) {
    program_.insert(program_.end(), instructions.begin(), instructions.end());
  }

  void add(const Action& action) {
    for (const Compute& compute : computes_of(action)) add_layer(compute);
  }

  /// Layers that both exchange tokens with their experts run together, and the others alone.
  void add_pair(const Action& forward, const Action& backward) {
    const std::vector<Compute> forwards = computes_of(forward);
    const std::vector<Compute> backwards = computes_of(backward);
    auto next = backwards.begin();
    for (const Compute& compute : forwards) {
      while (exchanges(compute) && next != backwards.end() && !exchanges(*next)) add_layer(*next++);
      if (!exchanges(compute) || next == backwards.end()) {
        add_layer(compute);
        continue;
      }
      const Units of_forward = open_layer(compute);
      const Units of_backward = open_layer(*next);
      program_.emplace_back(Overlapped{compute, *next});
      close_layer(compute, of_forward);
      close_layer(*next++, of_backward);
    }
    while (next != backwards.end()) add_layer(*next++);
  }

  /// `opening` comes before even the prefetches.
  Program finish(Program opening) && {
    if (trains_) {
      sum_what_is_left();
      wait_for_reductions();
      program_.emplace_back(GradientNorm{});
    }
    program_.emplace_back(Finish{});
    return with_prefetches(std::move(opening));
  }

 private:
  /// A layer's FSDP units: those of rows over the vocabulary and the others, of the weights and of
  /// the gradients.
  struct Units {
    std::vector<FsdpUnit> weight_rows;
    std::vector<FsdpUnit> weights;
    std::vector<FsdpUnit> gradient_rows;
    std::vector<FsdpUnit> gradients;
  };

  /// One for each layer.
  std::vector<Compute> computes_of(const Action& action) const {
    const int first = placement_.first_layer(action.piece);
    const int count = placement_.end_layer(action.piece) - first;
    if (count == 0) return {{action, {first, 0}, true, true}};
    std::vector<Compute> computes;
    for (int index = 0; index < count; ++index) {
      const int layer = first + (action.kind == ActionKind::Forward ? index : count - 1 - index);
      computes.push_back({action, {layer, 1}, index == 0, index == count - 1});
    }
    return computes;
  }

  bool exchanges(const Compute& compute) const {
    return compute.layers.count > 0 &&
           std::ranges::any_of(model_.layers[compute.layers.first].buckets,
                               [&](int bucket) { return placement_.divides_experts(bucket); });
  }

  static bool writes_gradients(const Compute& compute) {
    return compute.kind() == ActionKind::BackwardWeight || compute.kind() == ActionKind::Backward;
  }

  /// With one gradient buffer, a layer's B runs while the gradient before is reduced.
  bool allocates_late(int layer) const {
    return sharding_.gradient_budget() == 0 &&
           std::ranges::any_of(model_.layers[layer].buckets, [&](int bucket) {
             return sharding_.of(bucket).shards_gradient() && model_.buckets[bucket].trainable;
           });
  }

  void add_layer(const Compute& compute) {
    if (compute.layers.count == 0) {
      program_.emplace_back(compute);
    } else if (compute.kind() == ActionKind::Backward &&
               allocates_late(static_cast<int>(compute.layers.first))) {
      const auto& [action, layers, begins, ends, half] = compute;
      add_layer({action, layers, begins, false, ActionKind::BackwardInput});
      add_layer({action, layers, false, ends, ActionKind::BackwardWeight});
    } else {
      const Units units = open_layer(compute);
      merge(compute);
      close_layer(compute, units);
    }
  }

  Units open_layer(const Compute& compute) {
    const ActionKind kind = compute.kind();
    const auto layer = static_cast<int>(compute.layers.first);
    const bool reads = kind != ActionKind::BackwardWeight;
    const bool writes = writes_gradients(compute);
    trains_ |= writes;

    Units units;
    auto& [weight_rows, weights, gradient_rows, gradients] = units;
    for (const int bucket : model_.layers[layer].buckets) {
      const ShardLayout& layout = sharding_.of(bucket);
      for (FsdpUnit unit{bucket}; unit.index < layout.unit_count(); ++unit.index) {
        const bool is_row = unit.index < layout.row_units;
        if (reads && layout.reshards_weights()) {
          (is_row ? weight_rows : weights).push_back(unit);
        } else if (reads && stale_.contains(unit)) {
          wait_unshard(unit, layer);
        }
        if (writes && layout.shards_gradient() && model_.buckets[bucket].trainable) {
          (is_row ? gradient_rows : gradients).push_back(unit);
        }
      }
    }
    // The backward of a look-up does not read the table.
    if (kind != ActionKind::Forward && model_.layers[layer].kind != LayerKind::Head) {
      weight_rows.clear();
    }

    for (const FsdpUnit unit : weights) wait_unshard(unit, layer);
    for (const FsdpUnit unit : gradients) allocate(unit, layer);
    return units;
  }

  void close_layer(const Compute& compute, const Units& units) {
    const auto layer = static_cast<int>(compute.layers.first);
    const auto& [weight_rows, weights, gradient_rows, gradients] = units;
    for (const FsdpUnit unit : weight_rows) {
      wait_unshard(unit, layer);
      program_.emplace_back(Reshard{unit, layer});
    }
    for (const FsdpUnit unit : gradient_rows) {
      allocate(unit, layer);
      reduce_scatter(unit, layer);
    }
    for (const FsdpUnit unit : weights) program_.emplace_back(Reshard{unit, layer});
    for (const FsdpUnit unit : gradients) reduce_scatter(unit, layer);
    if (writes_gradients(compute) &&
        compute.action.microbatch + 1 == placement_.layout().schedule.chunks) {
      sum_across_zero_groups(layer);
      for (const int bucket : model_.layers[layer].buckets) reduce_accumulated(bucket, layer);
    }
  }

  void merge(const Compute& compute) {
    auto* last = compute.begins ? nullptr : std::get_if<Compute>(&program_.back());
    if (last == nullptr || last->action != compute.action || last->half != compute.half) {
      program_.emplace_back(compute);
      return;
    }
    last->layers = {std::min(last->layers.first, compute.layers.first), last->layers.count + 1};
    last->ends = compute.ends;
  }

  void wait_unshard(FsdpUnit unit, int layer) {
    program_.emplace_back(WaitUnshard{unit, layer, stale_.erase(unit) > 0});
  }

  // Backpressure: a new gradient is made only once those being reduced fit the budget.
  void allocate(FsdpUnit unit, int layer) {
    const int64_t budget = sharding_.gradient_budget();
    for (; std::ssize(scattering_) > std::min<int64_t>(budget, 1) && scattering_elements_ > budget;
         scattering_.pop_front()) {
      wait_for(scattering_.front().number);
      scattering_elements_ -= sharding_.elements(scattering_.front().unit);
    }
    program_.emplace_back(AllocateGradient{unit, layer});
  }

  void reduce_scatter(FsdpUnit unit, int layer) {
    scattering_.push_back(
        {unit, layer, data_parallel_kind(placement_, unit.bucket), reductions_++});
    scattering_elements_ += sharding_.elements(unit);
    start(scattering_.back());
  }

  void start(const ReduceGradient& reduction) {
    under_way_[reduction.number] = reduction.unit.bucket;
    program_.emplace_back(reduction);
  }

  void wait_for(int reduction) {
    if (under_way_.erase(reduction) > 0) program_.emplace_back(WaitReduce{reduction});
  }

  void reduce(int bucket, int layer, GroupKind group) {
    if (gradient_group(placement_, sharding_, group, bucket, layer).size() == 1) return;
    for (int unit = 0; unit < sharding_.of(bucket).gradient_units(); ++unit) {
      start({{bucket, unit}, layer, group, reductions_++});
    }
  }

  /// After a layer's last W of the step.
  void reduce_accumulated(int bucket, int layer) {
    const int zero = sharding_.of(bucket).zero;
    if (!model_.buckets[bucket].is_reduced() || zero > 1) return;
    if (zero == 1) return reduce(bucket, layer, data_parallel_kind(placement_, bucket));
    if (!by_mesh_groups_) return reduce(bucket, layer, GroupKind::Contributors);
    const std::vector<int> uses = placement_.uses(stage_, bucket);
    if (++finished_uses_[bucket] < uses.size()) return;
    if (uses.size() > 1) program_.emplace_back(SumUses{bucket});
    reduce(bucket, uses.front(), data_parallel_kind(placement_, bucket));
  }

  /// Hybrid sharding's all-reduce of the shards follows a layer behind their reduce-scatter, so
  /// that both overlap the backward. `layer` has just had its last W of the step.
  void sum_across_zero_groups(int layer) {
    if (placement_.layout().zero_groups() == 1) return;
    const std::optional<int> before = std::exchange(last_finished_layer_, layer);
    if (!before) return;
    for (const int bucket : model_.layers[*before].buckets) {
      const BucketSpec& spec = model_.buckets[bucket];
      if (!spec.is_reduced() || spec.layers.size() > 1) continue;
      if (!by_mesh_groups_ && sharding_.of(bucket).zero == 0) continue;
      for (const auto& [number, reduced] : std::map(under_way_)) {
        if (reduced == bucket) wait_for(number);
      }
      reduce(bucket, *before, by_mesh_groups_ ? GroupKind::Replicate : GroupKind::Contributors);
      summed_across_groups_.insert(bucket);
    }
  }

  // Stages reach a tied weight at different times, so an earlier collective between them would
  // hold up the pipeline's transfers behind it.
  void sum_what_is_left() {
    std::vector<int> buckets = placement_.buckets_of(stage_);
    std::erase_if(buckets, [&](int bucket) { return !model_.buckets[bucket].is_reduced(); });
    for (const int bucket : buckets) {
      if (sharding_.of(bucket).zero == 0 || summed_across_groups_.contains(bucket)) continue;
      if (sharding_.contributors(placement_, bucket) == 1) continue;
      if (waited_reductions_ == 0) wait_for_reductions();
      const std::vector<int> uses = placement_.uses(stage_, bucket);
      if (!by_mesh_groups_) {
        for (const int layer : uses) reduce(bucket, layer, GroupKind::Contributors);
      } else if (uses.size() > 1) {
        program_.emplace_back(SumUses{bucket});
      }
    }
    if (!by_mesh_groups_) return;
    for (const GroupKind group : {GroupKind::Replicate, GroupKind::Tensor, GroupKind::Pipeline}) {
      wait_for_reductions();
      for (const int bucket : buckets) {
        if (group == GroupKind::Replicate && summed_across_groups_.contains(bucket)) continue;
        reduce(bucket, placement_.uses(stage_, bucket).front(), group);
      }
    }
  }

  void wait_for_reductions() {
    if (std::exchange(waited_reductions_, reductions_) < reductions_) {
      program_.emplace_back(WaitReduce{});
    }
  }

  /// Starts each Unshard as early as the budget allows, and with any budget one ahead.
  Program with_prefetches(Program program) const {
    std::vector<WaitUnshard> waits;
    std::set<FsdpUnit> stale;
    for (const Instruction& instruction : program_) {
      const auto* wait = std::get_if<WaitUnshard>(&instruction);
      if (wait == nullptr) continue;
      waits.push_back(*wait);
      if (wait->refreshes) stale.insert(wait->unit);
    }

    size_t started = 0;
    size_t in_use = 0;
    int64_t elements_ahead = 0;
    const auto prefetch = [&] {
      for (; started < waits.size(); ++started) {
        const FsdpUnit unit = waits[started].unit;
        const int64_t elements = elements_ahead + sharding_.elements(unit);
        const int64_t budget = sharding_.weight_budget();
        if (started >= in_use + (budget > 0 ? 1 : 0) && elements > budget) return;
        elements_ahead = elements;
        program.emplace_back(
            Unshard{unit, sharding_.of(unit.bucket).zero == 3 || stale.contains(unit)});
      }
    };
    prefetch();
    for (const Instruction& instruction : program_) {
      if (const auto* wait = std::get_if<WaitUnshard>(&instruction)) {
        ++in_use;
        elements_ahead -= sharding_.elements(wait->unit);
        prefetch();
        stale.erase(wait->unit);
      }
      program.push_back(instruction);
    }
    return program;
  }

  const Placement& placement_;
  const Sharding& sharding_;
  const ModelSpec& model_;
  int stage_;
  bool by_mesh_groups_;  // a library has communicators only for those

  Program program_;
  bool trains_ = false;
  std::set<FsdpUnit> stale_;
  std::deque<ReduceGradient> scattering_;
  int64_t scattering_elements_ = 0;
  int reductions_ = 0;
  int waited_reductions_ = 0;
  std::map<int, int> under_way_;  // by number, the bucket of each reduction
  std::optional<int> last_finished_layer_;
  std::set<int> summed_across_groups_;   // buckets
  std::map<int, size_t> finished_uses_;  // by bucket
};

}  // namespace

Program lower(const Schedule& schedule, const Placement& placement, const Sharding& sharding,
              Backend backend, Stale stale, bool ahead) {
  const int stage = placement.layout().stage_of(sharding.worker());
  const std::vector<Program> transfers = backend == Backend::Nccl
                                             ? transfers_in_global_order(schedule, stage)
                                             : transfers_when_needed(schedule, stage);
  Lowering lowering(placement, sharding, backend, stale);
  Program opening = {Begin{}};
  bool validated = !ahead;
  if (ahead) {
    validated = !speculates(schedule, stage);
    opening.push_back(validated ? Instruction(Validate{}) : OptimizerStep{});
  }
  const std::vector<Action>& actions = schedule.actions[stage];
  for (size_t index = 0; index < actions.size(); ++index) {
    const bool is_pair = begins_pair(schedule, stage, index);
    Program before = transfers[index];
    if (!validated && (is_pair || !may_run_ahead(actions[index], schedule.pieces()))) {
      // After the sends, which others wait for, and during the wait for the next input.
      const auto is_send = [](const Instruction& each) {
        return std::holds_alternative<Send>(each);
      };
      before.insert(std::ranges::find_if_not(before, is_send), Validate{});
      validated = true;
    }
    lowering.add(before);
    if (is_pair) {
      lowering.add_pair(actions[index], actions[index + 1]);
      ++index;
    } else {
      lowering.add(actions[index]);
    }
  }
  lowering.add(transfers.back());
  return std::move(lowering).finish(std::move(opening));
}

Schedule forward_only(const Schedule& schedule, int chunks) {
  Schedule forwards{.chunks = chunks, .stage_of_piece = schedule.stage_of_piece};
  forwards.actions.resize(schedule.stages());
  // In wavefronts, an action waits only for an earlier front, so no placement can deadlock.
  for (int front = 0; front < schedule.pieces() + chunks - 1; ++front) {
    for (int piece = std::min(front, schedule.pieces() - 1); piece >= 0 && front - piece < chunks;
         --piece) {
      forwards.actions[schedule.stage_of_piece[piece]].push_back(
          {ActionKind::Forward, piece, front - piece});
    }
  }
  return forwards;
}

Program lower_move(const Placement& before, const Placement& after, int stage) {
  Program program = {Begin{}};
  // Sending waits for nobody, so it comes first.
  for (const int bucket : before.buckets_of(stage)) {
    if (before.home_of(bucket) != stage) continue;
    for (int to = 0; to < before.layout().stages(); ++to) {
      if (after.holds(to, bucket) && !before.holds(to, bucket)) {
        program.emplace_back(SendBucket{to, bucket});
      }
    }
  }
  for (const int bucket : after.buckets_of(stage)) {
    if (!before.holds(stage, bucket)) program.emplace_back(ReceiveBucket{bucket});
  }
  program.emplace_back(Finish{});
  return program;
}

}  // namespace actorpp
