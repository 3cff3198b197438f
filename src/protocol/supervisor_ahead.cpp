// The part of the supervisor's machine that lets steps run ahead, under pipeline.barrier = false.
#include <utility>

#include "protocol/supervisor_machine.hpp"

namespace actorpp::protocol {

// Whatever else follows the step that is under way has to see it settled.
void SupervisorMachine::run_ahead_if_sound() {
  const auto* train = std::get_if<Train>(&order_.value());
  if (layout_.barrier || train == nullptr || request_->kind != Request::Kind::Train) return;
  const int64_t step = train->step;
  if (step >= topology_.train.steps || signalled_ || !agenda_.empty() || callers_.far_behind() ||
      due(step, topology_.checkpoint.every) || evaluates_after(step) || wants_operators(step) ||
      wants_operators(step + 1) || !run_ahead_.allows()) {
    return;
  }
  const Update assumed = plain_update(step);
  ahead_ = step_after(progress_after(assumed, train->samples, /*scored=*/true));
  ahead_->assumed = assumed;
  tell_stages(Order(*ahead_));
}

void SupervisorMachine::give_verdict(const Update& update) {
  const bool holds = !update.skip && update.gradient_scale == ahead_->assumed->gradient_scale;
  tell_stages(Verdict{update, holds});
  order_ = *std::exchange(ahead_, std::nullopt);
  unanswered_ = layout_.workers();
  stalls_.watch(&*order_);
  if (!holds) {
    abandoning_ = true;
    agenda_.emplace_front(update);
    return;
  }
  await_snapshot_of(update);
  end_step(update);
  run_ahead_if_sound();
}

}  // namespace actorpp::protocol
