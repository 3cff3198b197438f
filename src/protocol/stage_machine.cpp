#include "protocol/stage_machine.hpp"

#include <algorithm>
#include <stdexcept>

#include "base/overloaded.hpp"

namespace actorpp::protocol {

StageMachine::StageMachine(int worker, std::shared_ptr<const Placement> placement,
                           Topology::Offload offload, Backend backend)
    : placement_(std::move(placement)),
      sharding_(*placement_, worker, offload),
      backend_(backend) {}

void StageMachine::receive(Envelope envelope) {
  if (auto* order = std::get_if<Order>(&envelope.message)) return accept(std::move(*order));
  const auto* input = std::get_if<StageInput>(&envelope.message);
  const InputKey key =
      input != nullptr ? InputKey(*input) : std::get<Handover>(envelope.message).bucket;
  if (!inputs_.emplace(key, std::move(envelope)).second) {
    throw std::logic_error("a stage got one input twice");
  }
}

void StageMachine::accept(Order order) {
  if (program_ != nullptr) {
    throw std::logic_error("a stage got an order before it had finished the last");
  }
  order_ = std::move(order);
  next_ = 0;
  other_ = {Begin{}, Finish{}};
  program_ = &other_;
  std::visit(Overloaded{[&](const Train&) { program_ = &passes(); },
                        [&](const Evaluate&) { program_ = &passes(); },
                        [&](const Decode&) { program_ = &passes(); },
                        [&](const Update& update) {
                          other_ = {Begin{}, OptimizerStep{}, Finish{}};
                          if (!update.skip) stale_ = std::max(stale_, Stale::Trained);
                        },
                        [&](const Move& move) {
                          const auto before = std::exchange(
                              placement_, placement_->moved(move.blocks, move.recompute));
                          const int stage = before->layout().stage_of(sharding_.worker());
                          other_ = lower_move(*before, *placement_, stage);
                          stale_ = Stale::All;
                          passes_.clear();
                        },
                        [&](const Prepare&) { stale_ = Stale::All; },
                        [&](const SetOffload& set) {
                          sharding_ = Sharding(*placement_, sharding_.worker(), set.offload);
                          stale_ = Stale::All;
                          passes_.clear();
                        },
                        [](const auto&) {}},
             order_);
}

const Program& StageMachine::passes() {
  const Stale stale = std::exchange(stale_, Stale::None);
  Program& program = passes_[{order_.index(), stale}];
  if (!program.empty()) return program;
  const Schedule& schedule = placement_->layout().schedule;
  if (std::holds_alternative<Train>(order_)) {
    return program = lower(schedule, *placement_, sharding_, backend_, stale);
  }
  const int chunks = std::holds_alternative<Decode>(order_) ? 1 : schedule.chunks;
  return program = lower(forward_only(schedule, chunks), *placement_, sharding_, backend_, stale);
}

std::optional<Task> StageMachine::next() {
  if (program_ == nullptr) return std::nullopt;
  Task task{*upcoming()};
  std::optional<InputKey> key;
  if (const auto* receive = std::get_if<Receive>(&task.instruction)) key = receive->input;
  if (const auto* receive = std::get_if<ReceiveBucket>(&task.instruction)) key = receive->bucket;
  if (key) {
    auto input = inputs_.extract(*key);
    if (input.empty()) return std::nullopt;
    task.input = std::move(input.mapped());
  }
  if (++next_ == program_->size()) program_ = nullptr;
  return task;
}

Address StageMachine::address_of(int stage) const {
  const Layout& layout = placement_->layout();
  return {Role::Stage, layout.worker(stage, layout.pipeline_group_of(sharding_.worker()))};
}

}  // namespace actorpp::protocol
