#include "protocol/stage_machine.hpp"

#include <algorithm>
#include <stdexcept>

#include "base/overloaded.hpp"

namespace actorpp::protocol {
namespace {

bool outlasts_abandoning(const Instruction& instruction) {
  return std::visit(
      []<class Kind>(const Kind&) {
        return std::is_same_v<Kind, Send> || std::is_same_v<Kind, Receive> ||
               std::is_same_v<Kind, Unshard> || std::is_same_v<Kind, WaitUnshard> ||
               std::is_same_v<Kind, Reshard> || std::is_same_v<Kind, Finish>;
      },
      instruction);
}

}  // namespace

StageMachine::StageMachine(int worker, std::shared_ptr<const Placement> placement,
                           Topology::Offload offload, Backend backend)
    : placement_(std::move(placement)),
      sharding_(*placement_, worker, offload),
      backend_(backend) {}

void StageMachine::receive(Envelope envelope) {
  if (auto* order = std::get_if<Order>(&envelope.message)) {
    const auto* train = std::get_if<Train>(order);
    if (train == nullptr || !train->assumed) return accept(std::move(*order));
    ahead_.emplace(train->step, *train);
    return;
  }
  InputKey key = std::monostate();
  if (const auto* input = std::get_if<StageInput>(&envelope.message)) key = *input;
  if (const auto* handover = std::get_if<Handover>(&envelope.message)) key = handover->bucket;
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
  abandoned_ = false;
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

void StageMachine::accept_step_ahead() {
  const auto* before = std::get_if<Train>(&order_);
  if (program_ != nullptr || before == nullptr) return;
  const auto next = ahead_.extract(before->step + 1);
  if (next.empty()) return;
  stale_ = std::max(stale_, Stale::Trained);
  accept(next.mapped());
}

const Program& StageMachine::passes() {
  const Stale stale = std::exchange(stale_, Stale::None);
  const auto* train = std::get_if<Train>(&order_);
  const bool ahead = train != nullptr && train->assumed;
  Program& program = passes_[{order_.index(), stale, ahead}];
  if (!program.empty()) return program;
  const Schedule& schedule = placement_->layout().schedule;
  if (train != nullptr)
    return program = lower(schedule, *placement_, sharding_, backend_, stale, ahead);
  const int chunks = std::holds_alternative<Decode>(order_) ? 1 : schedule.chunks;
  return program = lower(forward_only(schedule, chunks), *placement_, sharding_, backend_, stale);
}

std::optional<Task> StageMachine::next() {
  accept_step_ahead();
  if (program_ == nullptr) return std::nullopt;
  while (abandoned_ && !outlasts_abandoning(*upcoming())) ++next_;
  Task task{*upcoming()};
  std::optional<InputKey> key;
  if (const auto* receive = std::get_if<Receive>(&task.instruction)) key = receive->input;
  if (const auto* receive = std::get_if<ReceiveBucket>(&task.instruction)) key = receive->bucket;
  const bool validates = std::holds_alternative<Validate>(task.instruction);
  if (validates) key = std::monostate();
  if (key) {
    auto input = inputs_.extract(*key);
    if (input.empty()) return std::nullopt;
    task.input = std::move(input.mapped());
  }
  if (validates && !std::get<Verdict>(task.input->message).holds) {
    abandoned_ = true;
    stale_ = std::max(stale_, Stale::Trained);  // what it gathered was a preview
  }
  if (++next_ == program_->size()) program_ = nullptr;
  return task;
}

Address StageMachine::address_of(int stage) const {
  const Layout& layout = placement_->layout();
  return {Role::Stage, layout.worker(stage, layout.pipeline_group_of(sharding_.worker()))};
}

}  // namespace actorpp::protocol
