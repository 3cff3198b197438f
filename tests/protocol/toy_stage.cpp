#include "tests/protocol/toy_stage.hpp"

#include <algorithm>

#include "schedule/timing.hpp"

namespace actorpp::testing {
namespace {

using namespace protocol;

const Numbers& numbers_in(const Task& task) {
  return *static_cast<const Numbers*>(task.input->payload.get());
}

size_t most_in_flight(const Schedule& schedule, int piece) {
  std::vector<PieceCost> costs(schedule.pieces(), {.memory = 0});
  costs[piece].memory = 1;
  return static_cast<size_t>(peak_memory(schedule.actions[schedule.stage_of_piece[piece]], costs));
}

}  // namespace

ToyStage::ToyStage(int worker, const StageMachine& machine, const ToyWeights& all_weights)
    : worker_(worker), stage_(machine.placement()->layout().stage_of(worker)), machine_(&machine) {
  for (const int bucket : placement().buckets_of(stage_)) weights_[bucket] = all_weights.at(bucket);
  // An activation that waits here is in flight in the piece before; a gradient, in this one.
  const Schedule& schedule = placement().layout().schedule;
  for (int piece = 0; piece < schedule.pieces(); ++piece) {
    if (schedule.stage_of_piece[piece] != stage_) continue;
    if (piece > 0) most_waiting_inputs_ += most_in_flight(schedule, piece - 1);
    if (piece + 1 < schedule.pieces()) most_waiting_inputs_ += most_in_flight(schedule, piece);
  }
}

void ToyStage::begin(const Order& order, int64_t batch_size) {
  training_ = std::holds_alternative<Train>(order);
  decoding_ = std::holds_alternative<Decode>(order);
  actions_done_ = 0;
  if (training_) samples_ = samples_from(std::get<Train>(order).first_sample, batch_size);
  if (decoding_) samples_ = samples_from(std::get<Decode>(order).tokens.back(), 1);
  if (const auto* batch = std::get_if<Evaluate>(&order)) {
    samples_ = samples_from(batch->first_sample, batch->samples);
  }
  if (const auto* ordered = std::get_if<Update>(&order)) update(*ordered);
}

void ToyStage::check_turn(const Action& action) {
  if (!training_) return require(action.kind == ActionKind::Forward, "only training goes back");
  require(action == placement().layout().schedule.actions[stage_].at(actions_done_++),
          "a stage keeps to its schedule");
  require(machine_->waiting_inputs() <= most_waiting_inputs_, "a stage's queue is bounded");
}

void ToyStage::compute(const Action& action, Task& task) {
  check_turn(action);
  Numbers result;
  if (action.kind == ActionKind::Forward) {
    result = forward(action, task);
  } else {
    if (action.kind != ActionKind::BackwardWeight) result = backward_input(action, task);
    if (action.kind != ActionKind::BackwardInput) backward_weight(action);
  }
  if (task.output) task.output->payload = std::make_shared<Numbers>(std::move(result));
}

Numbers ToyStage::forward(const Action& action, const Task& task) {
  const Layout& layout = placement().layout();
  Held held;
  if (task.input) {
    held.output = numbers_in(task);
  } else {
    const size_t slots = static_cast<size_t>(layout.replicas) * layout.schedule.chunks;
    const size_t slot = action.microbatch * layout.replicas + layout.replica_of(worker_);
    for (size_t at = slot; at < samples_.size(); at += slots) held.output.push_back(samples_[at]);
  }
  for (int layer = placement().first_layer(action.piece);
       layer < placement().end_layer(action.piece); ++layer) {
    held.inputs.push_back(held.output);
    held.output = toy_forward(placement().model().layers[layer], weights_, std::move(held.output));
  }
  if (!task.output) {
    tally_.loss += toy_loss(held.output);
    tally_.scored += std::ssize(held.output);
    if (decoding_ && !held.output.empty()) {
      tally_.next_token = static_cast<int64_t>(toy_loss(held.output));
    }
  }
  if (!training_) return held.output;
  return (held_[{action.piece, action.microbatch}] = std::move(held)).output;
}

Numbers ToyStage::backward_input(const Action& action, const Task& task) {
  Held& held = held_.at({action.piece, action.microbatch});
  Numbers gradient = task.input ? numbers_in(task) : held.output;
  held.gradients.resize(held.inputs.size());
  for (size_t layer = held.inputs.size(); layer-- > 0;) {
    held.gradients[layer] = gradient;
    gradient = toy_backward(held.inputs[layer], std::move(gradient));
  }
  return gradient;
}

void ToyStage::backward_weight(const Action& action) {
  const Held& held = held_.at({action.piece, action.microbatch});
  for (size_t index = 0; index < held.inputs.size(); ++index) {
    const int layer = placement().first_layer(action.piece) + static_cast<int>(index);
    for (const int bucket : placement().model().layers[layer].buckets) {
      if (!placement().model().buckets[bucket].trainable) continue;
      const GradientView& sum = *static_cast<GradientView*>(gradient(bucket, layer).get());
      for (size_t element = 0; element < sum.size; ++element) {
        const uint64_t value =
            toy_weight_gradient(held.inputs[index], held.gradients.at(index), element);
        Summand& summand = sum[element];
        summand = {summand.value + value, mix(summand.order) + value};
      }
    }
  }
  held_.erase({action.piece, action.microbatch});
}

Payload ToyStage::gradient(int bucket, int layer) {
  std::shared_ptr<GradientView>& view = gradients_[{bucket, layer}];
  if (!view) {
    const size_t elements = weights_.at(bucket).weights.size();
    view = std::make_shared<GradientView>(
        GradientView{std::make_shared<std::vector<Summand>>(elements), 0, elements});
  }
  return view;
}

void ToyStage::update(const Update& update) {
  last_sum_orders_.clear();
  const std::vector<Summand>* first_use = nullptr;
  for (const auto& [key, view] : gradients_) {
    const auto [order, is_first_use] = last_sum_orders_.try_emplace(key.first);
    if (is_first_use) first_use = view->whole.get();
    require(*view->whole == *first_use, "each use of a bucket ends with the same sum");
    if (!is_first_use || update.skip) continue;
    Numbers values;
    for (const Summand& summand : *first_use) {
      values.push_back(summand.value);
      order->second = mix(order->second) + summand.order;
    }
    weights_.at(key.first).update(values, update.update);
  }
  for (const auto& entry : gradients_) std::ranges::fill(*entry.second->whole, Summand{});
  gradients_.clear();
}

Payload ToyStage::give(int bucket) const {
  return std::make_shared<ToyBucket>(weights_.at(bucket));
}

void ToyStage::take(int bucket, const Payload& payload) {
  const bool is_new = weights_.emplace(bucket, *static_cast<ToyBucket*>(payload.get())).second;
  require(is_new, "no stage is handed a bucket that it has");
}

Done ToyStage::finish() {
  require(!training_ || actions_done_ == placement().layout().schedule.actions[stage_].size(),
          "a stage runs all of its schedule");
  require(held_.empty() && machine_->waiting_inputs() == 0, "an order leaves nothing behind");
  std::erase_if(weights_, [&](const auto& held) { return !placement().holds(stage_, held.first); });
  require(weights_.size() == placement().buckets_of(stage_).size(), "no bucket is lost");
  return {worker_, std::exchange(tally_, {})};
}

ToyWeights ToyStage::share() const {
  const Layout& layout = placement().layout();
  ToyWeights mine = weights_;
  std::erase_if(mine, [&](const auto& held) {
    return layout.worker(placement().home_of(held.first), held.first % layout.replicas) != worker_;
  });
  return mine;
}

}  // namespace actorpp::testing
