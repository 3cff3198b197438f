#include "tests/protocol/toy_stage.hpp"

#include <algorithm>

#include "base/overloaded.hpp"
#include "schedule/timing.hpp"

namespace actorpp::testing {
namespace {

using namespace protocol;

struct ToyOps {
  using Tensor = ToyTensor;
  static Tensor rows(const Tensor& whole, Range rows) {
    return {whole.storage, {whole.range.first + rows.first, rows.count}};
  }
  static void accumulate(const Tensor& into, const Tensor& other, ReduceOp /*op*/) {
    require(into.range.count == other.range.count, "a shard is added to its own kind");
    for (int64_t at = 0; at < into.range.count; ++at) into[at].add(other[at]);
  }
  static void copy(const Tensor& to, const Tensor& from) {
    for (int64_t at = 0; at < to.range.count; ++at) to[at] = from[at];
  }
  static Tensor sum(const std::vector<Tensor>& /*addends*/) {
    throw std::logic_error("gradients and weights go in place");
  }
  static Tensor concatenate(const std::vector<Tensor>& parts) { return sum(parts); }
};

ToyTensor zeros(int64_t elements) {
  return {std::make_shared<std::vector<Summand>>(elements), {0, elements}};
}

ToyBucket masked(const ToyBucket& whole, const std::vector<Range>& kept) {
  ToyBucket part{Numbers(whole.weights.size()), Numbers(whole.weights.size())};
  for (const auto [first, count] : kept) {
    std::copy_n(whole.weights.begin() + first, count, part.weights.begin() + first);
    std::copy_n(whole.momentum.begin() + first, count, part.momentum.begin() + first);
  }
  return part;
}

size_t most_in_flight(const Schedule& schedule, int piece) {
  std::vector<PieceCost> costs(schedule.pieces(), {.memory = 0});
  costs[piece].memory = 1;
  return static_cast<size_t>(peak_memory(schedule.actions[schedule.stage_of_piece[piece]], costs));
}

}  // namespace

ToyStage::ToyStage(int worker, VirtualCluster& cluster, const ToyHistory& unsplit, int64_t step,
                   int64_t batch_size)
    : worker_(worker),
      stage_(cluster.stage(worker).placement()->layout().stage_of(worker)),
      cluster_(cluster),
      unsplit_(unsplit),
      step_(step),
      batch_size_(batch_size) {
  for (const int bucket : placement().buckets_of(stage_)) {
    weights_[bucket] = own_part(bucket, true_weights().at(bucket));
  }
  // An activation that waits here is in flight in the piece before; a gradient, in this one.
  const Schedule& schedule = placement().layout().schedule;
  for (int piece = 0; piece < schedule.pieces(); ++piece) {
    if (schedule.stage_of_piece[piece] != stage_) continue;
    if (piece > 0) most_waiting_inputs_ += most_in_flight(schedule, piece - 1);
    if (piece + 1 < schedule.pieces()) most_waiting_inputs_ += most_in_flight(schedule, piece);
  }
  if (!placement().layout().barrier) most_waiting_inputs_ *= 2;  // and those of the next step
}

void ToyStage::run(const Task& task) {
  std::visit(
      Overloaded{
          [&](const Begin&) { begin(); }, [&](const Compute& each) { compute(each); },
          [&](const Overlapped& each) {
            compute(each.forward);
            compute(each.backward);
          },
          [&](const Validate&) { validate(std::get<Verdict>(task.input->message)); },
          [&](const Send& each) {
            send({machine().address_of(each.stage), each.input,
                  std::make_shared<Numbers>(values_[each.input.backward])});
          },
          [&](const Receive& each) {
            received_[each.input] = *static_cast<Numbers*>(task.input->payload.get());
          },
          [&](const Unshard& each) { unshard(each); },
          [&](const WaitUnshard& each) { wait_unshard(each); },
          [&](const Reshard& each) { require(whole_.erase(each.unit) == 1, "a unit was whole"); },
          [&](const AllocateGradient& each) { allocated_.insert(each.unit); },
          [&](const ReduceGradient& each) { reduce(each); }, [](const WaitReduce&) {},
          [&](const SumUses& each) {
            const std::vector<int> uses = placement().uses(stage_, each.bucket);
            for (size_t use = 1; use < uses.size(); ++use) {
              for (FsdpUnit unit{each.bucket}; unit.index < std::ssize(own_shards(each.bucket));
                   ++unit.index) {
                ToyOps::accumulate(gradient_shard(unit, uses[0]), gradient_shard(unit, uses[use]),
                                   ReduceOp::Sum);
              }
            }
          },
          [&](const GradientNorm&) { note_norm(); },
          [&](const OptimizerStep&) {
            const auto* ordered = std::get_if<Update>(&machine().order());
            ordered != nullptr ? update(*ordered) : preview();
          },
          [&](const SendBucket& each) {
            send({machine().address_of(each.stage), Handover{each.bucket},
                  std::make_shared<ToyBucket>(weights_.at(each.bucket))});
          },
          [&](const ReceiveBucket& each) {
            const auto& taken = *static_cast<ToyBucket*>(task.input->payload.get());
            require(weights_.emplace(each.bucket, taken).second, "no stage gets a bucket twice");
          },
          [&](const Finish&) { finish(); }},
      task.instruction);
}

void ToyStage::send(Envelope envelope) {
  cluster_.send({Role::Stage, worker_}, std::move(envelope));
}

std::vector<Range> ToyStage::own_shards(int bucket) const {
  const ShardLayout& layout = sharding().of(bucket);
  if (layout.zero == 0) return {{0, placement().model().buckets[bucket].elements}};
  std::vector<Range> shards(layout.units.size());
  for (int unit = 0; Range& shard : shards) shard = layout.shard(unit++, layout.index);
  return shards;
}

ToyBucket ToyStage::own_part(int bucket, const ToyBucket& whole) const {
  return masked(whole, own_shards(bucket));
}

void ToyStage::begin() {
  done_ = {worker_};
  actions_done_ = 0;
  std::visit(
      Overloaded{
          [&](const Train& each) { samples_ = samples_from(each.first_sample, batch_size_); },
          [&](const Evaluate& each) { samples_ = samples_from(each.first_sample, each.samples); },
          [&](const Decode& each) { samples_ = samples_from(each.tokens.back(), 1); },
          [&](const Move&) { whole_.clear(); }, [](const auto&) {}},
      machine().order());
}

void ToyStage::begin_action(const Action& action) {
  const Layout& layout = placement().layout();
  if (std::holds_alternative<Train>(machine().order())) {
    require(action == layout.schedule.actions[stage_].at(actions_done_++),
            "a stage keeps to its schedule");
    require(machine().waiting_inputs() + received_.size() <= most_waiting_inputs_,
            "a stage's queue is bounded");
  } else {
    require(action.kind == ActionKind::Forward, "only training goes back");
  }
  Numbers& values = this->values(action);
  values.clear();
  if (input_piece(action, layout.schedule.pieces()) >= 0) {
    values = received_.at(input_of(action));
    received_.erase(input_of(action));
  } else if (action.kind == ActionKind::Forward) {
    const int first = action.microbatch * layout.replicas + layout.index(worker_, replica_axes);
    for (int at = first; at < std::ssize(samples_);
         at += layout.replicas * layout.schedule.chunks) {
      values.push_back(samples_[at]);
    }
  } else if (action.kind != ActionKind::BackwardWeight) {
    values = outputs_.extract(action.microbatch).mapped();
  }
}

void ToyStage::compute(const Compute& compute) {
  const ActionKind kind = compute.kind();
  const int piece = compute.action.piece;
  const int microbatch = compute.action.microbatch;
  const bool trains = std::holds_alternative<Train>(machine().order());
  Numbers& values = this->values(compute.action);
  if (compute.begins) begin_action(compute.action);
  for (int64_t index = 0; index < compute.layers.count; ++index) {
    const int64_t place = kind == ActionKind::Forward ? index : compute.layers.count - 1 - index;
    const auto layer = static_cast<int>(compute.layers.first + place);
    check_weights(layer, kind);
    if (kind == ActionKind::Forward) {
      if (trains) saved_[{layer, microbatch}].input = values;
      values = toy_forward(placement().model().layers[layer], true_weights(), std::move(values));
      continue;
    }
    Saved& saved = saved_.at({layer, microbatch});
    if (kind != ActionKind::BackwardWeight) {
      saved.gradient = values;
      values = toy_backward(saved.input, std::move(values));
    }
    if (kind == ActionKind::BackwardInput) continue;
    write_gradients(layer, saved);
    saved_.erase({layer, microbatch});
  }
  const bool is_last_piece = piece + 1 == placement().layout().schedule.pieces();
  if (!compute.ends || kind != ActionKind::Forward || !is_last_piece) return;
  if (trains) outputs_[microbatch] = values;
  done_.tally.loss += toy_loss(values);
  done_.tally.scored += std::ssize(values);
  if (std::holds_alternative<Decode>(machine().order()) && !values.empty()) {
    done_.tally.next_token = static_cast<int64_t>(toy_loss(values));
  }
}

// A layer computes with the true weights, once it is shown that this worker has them.
void ToyStage::check_weights(int layer, ActionKind kind) {
  require(rows_owed_.empty(), "a layer gets all rows of its matrix");
  if (kind == ActionKind::BackwardWeight) return;
  const LayerSpec& spec = placement().model().layers[layer];
  for (const int bucket : spec.buckets) {
    const ShardLayout& layout = sharding().of(bucket);
    for (FsdpUnit unit{bucket}; unit.index < layout.unit_count(); ++unit.index) {
      if (layout.zero < 3 || unit.index >= layout.row_units) {
        require(whole_.contains(unit), "a layer's weights are whole and fresh");
      } else if (kind == ActionKind::Forward || spec.kind == LayerKind::Head) {
        rows_owed_.insert(unit);
      }
    }
  }
}

void ToyStage::write_gradients(int layer, const Saved& saved) {
  for (const int bucket : placement().model().layers[layer].buckets) {
    const BucketSpec& spec = placement().model().buckets[bucket];
    if (!spec.trainable) continue;
    const ShardLayout& layout = sharding().of(bucket);
    Numbers& written = written_[{bucket, layer}] = Numbers(spec.elements);
    for (int64_t at = 0; at < spec.elements; ++at) {
      written[at] = toy_weight_gradient(saved.input, saved.gradient, at);
      if (!layout.shards_gradient()) gradient({bucket, layer})[at].add({written[at], written[at]});
    }
    require(!layout.shards_gradient() || layout.row_units == layout.unit_count() ||
                allocated_.contains({bucket, layout.unit_count() - 1}),
            "a W has a buffer to write into");
  }
}

void ToyStage::unshard(const Unshard& unshard) {
  const auto [bucket, unit] = unshard.unit;
  const ShardLayout& layout = sharding().of(bucket);
  const Range range = layout.units[unit];
  const ToyTensor buffer = unsharding_.emplace_back(zeros(range.count));
  for (int64_t at = 0; at < range.count; ++at) {
    buffer[at].value = weights_.at(bucket).weights[range.first + at];
  }
  cluster_.start<ToyOps>(
      worker_, mesh_group(placement().layout(), worker_, GroupKind::DataParallel),
      {CollectiveKind::AllGather, buffer, split_rows(range.count, layout.size), true});
}

void ToyStage::wait_unshard(const WaitUnshard& wait) {
  const Range range = sharding().of(wait.unit.bucket).units[wait.unit.index];
  const Numbers& expected = true_weights().at(wait.unit.bucket).weights;
  for (int64_t at = 0; at < range.count; ++at) {
    require(machine().abandoned() || unsharding_.at(0)[at].value == expected[range.first + at],
            "a gather is of this step");
  }
  unsharding_.pop_front();
  require(whole_.insert(wait.unit).second || machine().abandoned(),
          "nothing is gathered that is there already");
  rows_owed_.erase(wait.unit);
}

ToyTensor ToyStage::gradient(Use use) {
  ToyTensor& tensor = gradients_[use];
  if (!tensor.storage) tensor = zeros(placement().model().buckets[use.first].elements);
  return tensor;
}

ToyTensor ToyStage::gradient_shard(FsdpUnit unit, int layer) {
  return ToyOps::rows(gradient({unit.bucket, layer}), own_shards(unit.bucket)[unit.index]);
}

void ToyStage::reduce(const ReduceGradient& reduce) {
  const auto [bucket, unit] = reduce.unit;
  const ShardLayout& layout = sharding().of(bucket);
  CollectiveCall<ToyTensor> call{.input = gradient_shard(reduce.unit, reduce.layer),
                                 .in_place = true};
  if (layout.zero > 0 && reduce.group == GroupKind::DataParallel) {
    const Range range = layout.units[unit];
    call.kind = CollectiveKind::ReduceScatter;
    if (layout.shards_gradient()) {
      require(allocated_.erase(reduce.unit) == 1, "a gradient is reduced once");
      call.addend = std::exchange(call.input, zeros(range.count));
      for (int64_t at = 0; at < range.count; ++at) {
        const uint64_t value = written_.at({bucket, reduce.layer})[range.first + at];
        call.input[at] = {value, value};
      }
    } else {
      call.input = ToyOps::rows(gradient({bucket, reduce.layer}), range);
    }
  }
  const GroupSpec group =
      gradient_group(placement(), sharding(), reduce.group, bucket, reduce.layer);
  call.shards = split_rows(call.input.range.count, group.size());
  cluster_.start<ToyOps>(worker_, group, call);
}

void ToyStage::note_norm() {
  for (const NormShard& shard : sharding().norm_shards(placement())) {
    const ToyTensor total =
        gradient_shard(shard.unit, placement().uses(stage_, shard.unit.bucket)[0]);
    const auto [first, count] =
        split_range(total.range.count, shard.contributor, shard.contributors);
    double sum = 0;
    for (int64_t at = first; at < first + count; ++at) sum += toy_square(total[at].value);
    done_.squares.push_back({shard, sum});
  }
}

void ToyStage::preview() {
  settled_ = weights_;
  step_weights(std::get<Train>(machine().order()).assumed->update);
}

void ToyStage::validate(const Verdict& verdict) {
  if (!verdict.holds) return;
  if (!std::exchange(settled_, std::nullopt)) step_weights(verdict.update.update);
  clear_gradients();
}

void ToyStage::update(const Update& update) {
  if (settled_) weights_ = *std::exchange(settled_, std::nullopt);
  step_weights(update.update);
  clear_gradients();
}

void ToyStage::step_weights(int64_t update) {
  step_ = update;
  last_sum_orders_.clear();
  for (auto& [bucket, held] : weights_) {
    if (!placement().model().buckets[bucket].trainable) continue;
    const ToyTensor total = gradient({bucket, placement().uses(stage_, bucket)[0]});
    Numbers values(held.weights.size());
    for (const auto [first, count] : own_shards(bucket)) {
      for (int64_t at = first; at < first + count; ++at) {
        values[at] = total[at].value;
        last_sum_orders_[bucket] = mix(last_sum_orders_[bucket]) + total[at].order;
      }
    }
    held.update(values, step_);
    require(held == own_part(bucket, true_weights().at(bucket)),
            "every worker makes the unsplit model's update");
    std::erase_if(whole_, [index = bucket](FsdpUnit unit) { return unit.bucket == index; });
  }
}

void ToyStage::clear_gradients() {
  for (const auto& [use, tensor] : std::exchange(gradients_, {})) {
    std::ranges::fill(*tensor.storage, Summand{});
  }
}

void ToyStage::finish() {
  if (machine().abandoned()) {
    saved_.clear();
    received_.clear();
    rows_owed_.clear();
  } else if (std::holds_alternative<Train>(machine().order())) {
    require(actions_done_ == placement().layout().schedule.actions[stage_].size(),
            "a stage runs all of its schedule");
  }
  require(saved_.empty() && received_.empty() && unsharding_.empty() && allocated_.empty() &&
              rows_owed_.empty() &&
              (machine().waiting_inputs() == 0 || !placement().layout().barrier),
          "an order leaves nothing behind");
  std::erase_if(weights_, [&](const auto& held) { return !placement().holds(stage_, held.first); });
  require(weights_.size() == placement().buckets_of(stage_).size(), "no bucket is lost");
  send({{Role::Supervisor}, done_});
}

ToyWeights ToyStage::part_to_save() const {
  ToyWeights mine;
  for (const auto& [bucket, held] : weights_) {
    const auto share = sharding().saved_share(placement(), bucket);
    if (!share) continue;
    std::vector<Range> ranges = own_shards(bucket);
    for (Range& range : ranges) {
      const Range part = split_range(range.count, share->index, share->savers);
      range = {range.first + part.first, part.count};
    }
    mine[bucket] = masked(held, ranges);
  }
  return mine;
}

}  // namespace actorpp::testing
