// The half of the supervisor's machine that turns the clients' requests into orders, and replies.
#include <algorithm>
#include <utility>

#include "protocol/supervisor_machine.hpp"

namespace actorpp::protocol {

using Kind = Request::Kind;

void SupervisorMachine::take(Call call) {
  if (!callers_.add(std::move(call))) return;
  if (const auto problem = callers_.disagreement()) return stop(Stop::Reason::BadInput, *problem);
  request_ = callers_.first().request;
  reply_ = {.note = callers_.first().note};
  order_given_at_ = now_;
  const Kind kind = request_->kind;
  if (kind == Kind::Share) return advance();

  const bool reference = kind == Kind::Reference;
  const bool only_reads = kind == Kind::Generate || kind == Kind::Parameter || reference;
  if (job_.opening && !only_reads) {
    announce(*std::exchange(job_.opening, std::nullopt));
    if (progress_.step > 0) announce(ResumeEvent{progress_.step});
  }
  if (std::exchange(prepared_reference_, reference) != reference)
    agenda_.emplace_back(Prepare{reference});
  plan_request();
  advance();
}

void SupervisorMachine::plan_request() {
  switch (request_->kind) {
    case Kind::Step:
    case Kind::Backward:
      catch_up_with_snapshot();
      agenda_.emplace_back(step_after(progress_));
      break;
    case Kind::Update:
      plan_update();
      break;
    case Kind::Evaluate:
    case Kind::Reference:
      agenda_.emplace_back(evaluation_from(0));
      break;
    case Kind::Generate:
      agenda_.emplace_back(Decode{request_->prompt, 0, request_->sampling, /*restarts=*/true});
      break;
    case Kind::Parameter:
    case Kind::Gradient:
      agenda_.emplace_back(
          Read{request_->name, request_->kind == Kind::Gradient,
               request_->kind == Kind::Gradient ? 1 / step_.loss_scale.value_or(1) : 1});
      break;
    case Kind::Save:
      if (saved_step_ != progress_.step) agenda_.emplace_back(Save{progress_.step});
      break;
    case Kind::Finish:
      plan_closing();
      break;
    case Kind::Train:  // `advance` plans it step by step
      catch_up_with_snapshot();
      break;
    case Kind::Share:
      break;
  }
}

// A snapshot is taken before its step's checkpoint and evaluation, which the failure may have cost.
void SupervisorMachine::catch_up_with_snapshot() {
  const std::optional<int64_t> saved = std::exchange(job_.checkpoint_before_snapshot, std::nullopt);
  const int64_t step = progress_.step;
  if (!saved || step != job_.start.step || step >= topology_.train.steps) return;
  const int64_t every = topology_.checkpoint.every;
  plan_checkpoint_and_evaluation(every > 0 && step / every > *saved / every && saved_step_ != step,
                                 evaluates_after(step));
}

// The checkpoint comes first, so that an export that fails costs no step.
void SupervisorMachine::plan_closing() {
  // One such step may be a bad batch.
  if (non_finite_steps_ > 1) return stop_diverged();
  closing_ = true;
  const bool checkpoints = topology_.checkpoint.every > 0;
  const bool evaluates =
      job_.eval_samples > 0 && !interrupted() && evaluated_step_ != progress_.step;
  plan_checkpoint_and_evaluation(checkpoints && progress_.step > 0 && saved_step_ != progress_.step,
                                 evaluates && tracks_best());
  retire_if_sound();
  if (topology_.output.export_model && (!interrupted() || !checkpoints)) {
    agenda_.emplace_back(Export{});
  }
  if (evaluates && !tracks_best()) agenda_.emplace_back(evaluation_from(0));
}

void SupervisorMachine::advance() {
  if (order_ || stopped_) return;
  if (!request_) {
    if (farewell_ && !checkpoint_ && unsnapshotted_ == 0) stop(Stop::Reason::Left, *farewell_);
    return;
  }
  if (request_->kind == Kind::Train && agenda_.empty() && !closing_) {
    if (callers_.far_behind()) return;
    if (progress_.step < topology_.train.steps && !signalled_ && !stops_early()) {
      agenda_.emplace_back(step_after(progress_));
    } else {
      plan_closing();
      if (stopped_) return;
    }
  }
  if (agenda_.empty()) return reply_when_settled();
  // Predictions must not pile up at a slow callback.
  const auto* evaluate = std::get_if<Evaluate>(&agenda_.front());
  if (evaluate != nullptr && evaluate->predicts && !callers_.all_heard()) return;
  // One checkpoint at a time bounds the memory that a slow disk can take.
  if (checkpoint_ && std::holds_alternative<Save>(agenda_.front())) return;
  if (checkpoint_ && std::holds_alternative<Export>(agenda_.front())) return;
  // A snapshot overwrites the one before the last, so the last must be whole.
  const auto* update = std::get_if<Update>(&agenda_.front());
  if (update != nullptr && update->snapshot && unsnapshotted_ > 0) {
    return stalls_.watch(&agenda_.front());
  }
  Order order = std::move(agenda_.front());
  agenda_.pop_front();
  ahead_ ? give_verdict(std::get<Update>(order)) : give(std::move(order));
}

void SupervisorMachine::reply_when_settled() {
  if (checkpoint_ && (closing_ || request_->kind == Kind::Save)) return;
  if (closing_ && !std::holds_alternative<EndEvent>(reply_.result)) {
    announce(reply_.result = end_event());
  }
  // What a callback throws on one rank must reach this call on all.
  if (!callers_.all_heard()) return;
  reply_.step = progress_.step;
  for (Envelope& envelope : callers_.reply(reply_)) commands_.emplace_back(std::move(envelope));
  request_.reset();
  closing_ = signalled_ = false;
}

Train SupervisorMachine::step_after(const Progress& progress) const {
  const int64_t step = progress.step + 1;
  const std::optional<int64_t> handed = request_->handed;
  return {step,
          handed ? 0 : progress.cursor,
          wants_spans(step),
          handed.value_or(topology_.train.batch_size),
          progress.loss_scale.value_or(LossScale()).scale,
          wants_operators(step)};
}

Evaluate SupervisorMachine::evaluation_from(int64_t sample) const {
  // One to a microbatch, so that a sequence's figure is the same whichever others are needed.
  const bool reference = request_->kind == Kind::Reference;
  const int64_t most =
      reference ? int64_t{layout_.replicas} * layout_.schedule.chunks : topology_.train.batch_size;
  return {sample, std::min(most, samples_to_evaluate() - sample), callers_.want_predictions(),
          reference};
}

int64_t SupervisorMachine::samples_to_evaluate() const {
  return evaluates_handed() ? *request_->handed : job_.eval_samples;
}

bool SupervisorMachine::evaluates_handed() const {
  return (request_->kind == Kind::Evaluate || request_->kind == Kind::Reference) &&
         request_->handed;
}

bool SupervisorMachine::wants_spans(int64_t step) const {
  const auto& trace = topology_.output.trace;
  return (trace && step >= (*trace)[0] && step <= (*trace)[1]) || step == topology_.train.steps ||
         step == job_.start.step + topology_.output.ignore_steps + 1;
}

bool SupervisorMachine::wants_operators(int64_t step) const {
  const Topology::Output& output = topology_.output;
  if (!output.trace) return output.profile && step > job_.start.step + output.ignore_steps;
  return output.profile && step >= (*output.trace)[0] && step <= (*output.trace)[1];
}

EndEvent SupervisorMachine::end_event() const {
  EndEvent end{progress_.step, interrupted(), std::vector<int64_t>(layout_.ranks)};
  for (const Done& answer : answers_) {
    int64_t& peak = end.peak_memory_bytes[layout_.rank_of(answer.worker)];
    peak = std::max(peak, answer.profile.peak_memory_bytes);
    end.held.push_back(answer.profile.held);
  }
  end.stopped_early = stops_early();
  return end;
}

}  // namespace actorpp::protocol
