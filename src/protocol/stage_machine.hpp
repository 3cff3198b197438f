#pragma once

#include <map>
#include <memory>
#include <optional>
#include <tuple>
#include <utility>
#include <variant>

#include "program/lower.hpp"
#include "protocol/messages.hpp"

namespace actorpp::protocol {

struct Task {
  Instruction instruction;
  std::optional<Envelope> input;  // for a Receive, a ReceiveBucket or a Validate
};

/// Lowers each order to a program, and hands out its instructions.
class StageMachine {
 public:
  StageMachine(int worker, std::shared_ptr<const Placement> placement,
               Topology::Offload offload = {}, Backend backend = Backend::Messages);

  void receive(Envelope envelope);

  /// The next instruction, once its input has come.
  std::optional<Task> next();
  /// The one that `next` would give, or null between orders.
  const Instruction* upcoming() const {
    return program_ != nullptr ? &(*program_)[next_] : nullptr;
  }

  /// Whether the step that is under way ran ahead in vain. It computes no more, and only ends its
  /// transfers and gathers, which others wait for.
  bool abandoned() const { return abandoned_; }

  const Order& order() const { return order_; }
  /// From a Move on, the new one.
  const std::shared_ptr<const Placement>& placement() const { return placement_; }
  const Sharding& sharding() const { return sharding_; }
  /// The stage that this worker's microbatches reach there.
  Address address_of(int stage) const;
  size_t waiting_inputs() const { return inputs_.size(); }

 private:
  using InputKey = std::variant<StageInput, int, std::monostate>;  // or a bucket, or the Verdict

  void accept(Order order);
  void accept_step_ahead();
  const Program& passes();

  std::shared_ptr<const Placement> placement_;
  Sharding sharding_;
  Backend backend_;
  Stale stale_ = Stale::All;

  Order order_;
  const Program* program_ = nullptr;
  size_t next_ = 0;
  std::map<std::tuple<size_t, Stale, bool>, Program> passes_;  // by the kind of order, and `ahead`
  std::map<int64_t, Train> ahead_;  // by step, until the one before has ended here
  bool abandoned_ = false;
  Program other_;
  std::map<InputKey, Envelope> inputs_;
};

}  // namespace actorpp::protocol
