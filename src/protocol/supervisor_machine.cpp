#include "protocol/supervisor_machine.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <stdexcept>
#include <tuple>
#include <utility>

#include "base/overloaded.hpp"
#include "protocol/learning_rate.hpp"
#include "protocol/predictions.hpp"

namespace actorpp::protocol {
namespace {

double per_token(double sum, int64_t tokens) {
  return tokens > 0 ? sum / static_cast<double>(tokens) : std::numeric_limits<double>::quiet_NaN();
}

void add(Tally& to, const Tally& tally) {
  to.loss += tally.loss;
  to.balance_loss += tally.balance_loss;
  to.terms += tally.terms;
  to.add_metrics(tally.metrics);
  to.scored += tally.scored;
  to.correct += tally.correct;
  to.input_tokens += tally.input_tokens;
  to.next_token = std::max(to.next_token, tally.next_token);
}

std::vector<ExpertLoad> expert_load_of(const std::vector<Done>& answers) {
  std::map<int, std::vector<int64_t>> by_layer;
  for (const Done& answer : answers) {
    for (const auto& [layer, tokens] : answer.expert_load) {
      std::vector<int64_t>& total = by_layer.try_emplace(layer, tokens.size()).first->second;
      std::ranges::transform(total, tokens, total.begin(), std::plus());
    }
  }
  std::vector<ExpertLoad> load;
  load.reserve(by_layer.size());
  for (auto& [layer, tokens] : by_layer) load.push_back({layer, std::move(tokens)});
  return load;
}

// Sorted, so that neither the stage boundaries nor the order of arrival change a bit.
double norm_of(const std::vector<Done>& answers) {
  std::vector<ShardSquares> squares;
  for (const Done& answer : answers) {
    squares.insert(squares.end(), answer.squares.begin(), answer.squares.end());
  }
  std::ranges::sort(squares, {}, [](const ShardSquares& part) {
    return std::tuple(part.shard.unit.bucket, part.shard.first_sharer, part.shard.number);
  });
  double sum = 0;
  for (const ShardSquares& part : squares) sum += part.sum;
  return std::sqrt(sum);
}

}  // namespace

SupervisorMachine::SupervisorMachine(Topology topology, Layout layout, Job job)
    : topology_(std::move(topology)),
      layout_(std::move(layout)),
      job_(std::move(job)),
      progress_(job_.start),
      callers_(layout_.ranks, layout_.workers()),
      stalls_(topology_.supervisor, layout_),
      answers_(layout_.workers()),
      run_ahead_(topology_.optimizer.clip_norm == 0 &&
                 topology_.train.precision != Topology::Precision::Fp16),
      snapshot_step_(job_.checkpoint_before_snapshot ? progress_.step : 0) {
  if (const int64_t saved = job_.checkpoint_before_snapshot.value_or(progress_.step); saved > 0) {
    saved_step_ = saved;
  }
  if (topology_.train.precision != Topology::Precision::Fp16) {
    progress_.loss_scale.reset();
  } else if (!progress_.loss_scale) {
    progress_.loss_scale = {topology_.train.loss_scale};
  }
}

std::vector<Command> SupervisorMachine::receive(Message message, double now) {
  if (stopped_) return {};
  now_ = now;
  std::visit(
      Overloaded{[&](Done& done) {
                   Done& answer = answers_.at(done.worker);
                   answer = std::move(done);
                   answered();
                 },
                 [&](Heartbeat& heartbeat) {
                   if (auto text = stalls_.receive(heartbeat, now_)) {
                     stopped_ = true;
                     commands_.emplace_back(Abort{std::move(*text)});
                   }
                 },
                 [&](Saved& saved) {
                   checkpoint_.value().publish.receipts.at(saved.worker) = std::move(saved.receipt);
                   ++checkpoint_->parts;
                   publish_if_whole();
                 },
                 [&](Published&) {
                   announce(CheckpointEvent{checkpoint_.value().publish.progress.step,
                                            *checkpoint_->stall_seconds});
                   checkpoint_.reset();
                   keep_best_if_published();
                   retire_if_sound();
                   advance();
                 },
                 [&](Snapshotted&) {
                   if (--unsnapshotted_ == 0) advance();
                 },
                 [&](Call& call) { take(std::move(call)); },
                 [&](Heard&) {
                   callers_.heard();
                   advance();
                 },
                 // One that crossed its reply is not meant for the next request.
                 [&](Interrupt& interrupt) { signalled_ |= callers_.has_called(interrupt.rank); },
                 [&](Leave& leave) {
                   farewell_ = farewell_.value_or(leave.text);
                   left_by_exception_ |= leave.by_exception;
                   advance();
                 },
                 [&](Failure& failure) {
                   stop(failure.bad_input ? Stop::Reason::BadInput : Stop::Reason::Failed,
                        failure.text);
                 },
                 [](auto&) { throw std::logic_error("the supervisor got another's message"); }},
      message);
  return std::exchange(commands_, {});
}

void SupervisorMachine::give(Order order) {
  if (const auto* exports = std::get_if<Export>(&order); exports != nullptr && !exports->joins) {
    commands_.emplace_back(BeginExport{});
  }
  if (std::holds_alternative<Save>(order)) {
    const int keep = checkpoints_to_keep();
    checkpoint_ = PendingCheckpoint{{progress_, std::vector<std::string>(layout_.workers()), keep}};
    untried_step_.reset();
    if (keep > topology_.checkpoint.keep) untried_step_ = progress_.step;
    saved_step_ = progress_.step;
  }
  if (const auto* update = std::get_if<Update>(&order)) await_snapshot_of(*update);
  tell_stages(order);
  unanswered_ = layout_.workers();
  stalls_.watch(&order);
  order_ = std::move(order);
  run_ahead_if_sound();
}

void SupervisorMachine::tell_stages(const Message& message) {
  for (int worker = 0; worker < layout_.workers(); ++worker) {
    commands_.emplace_back(Envelope{{Role::Stage, worker}, message});
  }
}

void SupervisorMachine::await_snapshot_of(const Update& update) {
  if (!update.snapshot) return;
  unsnapshotted_ = layout_.workers();
  snapshot_step_ = update.snapshot->progress.step;
}

void SupervisorMachine::answered() {
  if (--unanswered_ > 0) return;
  stalls_.watch(nullptr);
  const Order order = std::exchange(order_, std::nullopt).value();
  std::visit([&](const auto& finished) { conclude(finished); }, order);
  order_given_at_ = now_;
  advance();
}

void SupervisorMachine::conclude(const Prepare& /*prepare*/) { last_step_ended_at_ = now_; }

void SupervisorMachine::conclude(const Train& train) {
  if (std::exchange(abandoning_, false)) return;
  const Tally tally = total();
  const double norm = norm_of(answers_) / train.loss_scale;
  stalls_.note_step(now_ - order_given_at_);
  step_ = {.step = train.step,
           .loss = mean_of(tally.loss, tally),
           .grad_norm = norm,
           .lr = plain_update(train.step).lr,
           .tokens = tally.scored,
           .input_tokens = tally.input_tokens,
           .skipped = tally.scored == 0 || !std::isfinite(norm)};
  for (Done& answer : answers_) step_.workers.push_back(std::move(answer.profile));
  step_.expert_load = expert_load_of(answers_);
  if (topology_.moe.balance == Topology::Moe::Balance::Sample) {
    step_.balance_loss = tally.balance_loss;
  }
  step_.metrics = metrics_of(tally);
  if (progress_.loss_scale) step_.loss_scale = train.loss_scale;
  // An overflow that a lower loss scale may cure is no sign of divergence.
  const bool curable = step_.skipped && train.loss_scale > 1 && std::isfinite(step_.loss);
  if (tally.scored > 0 && !curable) non_finite_steps_ = step_.skipped ? non_finite_steps_ + 1 : 0;
  if (!step_.skipped) last_finite_step_ = train.step;
  retire_if_sound();
  samples_taken_ = request_->handed ? 0 : train.samples;
  if (request_->kind == Request::Kind::Backward) {
    reply_.result = step_;
  } else {
    plan_update();
  }
}

Update SupervisorMachine::plain_update(int64_t step) const {
  return {progress_.updates + 1,
          request_->lr.value_or(learning_rate(topology_.optimizer, step, topology_.train.steps)),
          1 / progress_.loss_scale.value_or(LossScale()).scale};
}

void SupervisorMachine::plan_update() {
  Update update = plain_update(step_.step);
  step_.lr = update.lr;
  const double limit = topology_.optimizer.clip_norm;
  // The 1e-6 is clip_grad_norm_'s.
  const double scale = limit > 0 ? std::min(1.0, limit / (step_.grad_norm + 1e-6)) : 1.0;
  update.gradient_scale = scale / step_.loss_scale.value_or(1);
  update.skip = step_.skipped;
  run_ahead_.note_update(scale == 1 && !update.skip, ahead_.has_value());
  const bool is_last =
      request_->kind == Request::Kind::Train && step_.step >= topology_.train.steps;
  if (due(step_.step, topology_.checkpoint.snapshot_every) && non_finite_steps_ == 0 && !is_last) {
    update.snapshot = {progress_after(update, samples_taken_, step_.tokens > 0), snapshot_step_};
  }
  agenda_.emplace_front(update);
}

Progress SupervisorMachine::progress_after(const Update& update, int64_t samples,
                                           bool scored) const {
  Progress after{progress_.step + 1, progress_.updates + (update.skip ? 0 : 1),
                 progress_.cursor + samples, progress_.loss_scale, progress_.best};
  if (after.loss_scale && scored) after.loss_scale->update(update.skip);
  return after;
}

void SupervisorMachine::conclude(const Update& update) {
  for (const Done& answer : answers_) {
    WorkerProfile& worker = step_.workers[answer.worker];
    worker.update_seconds = answer.profile.update_seconds;
    worker.peak_memory_bytes = answer.profile.peak_memory_bytes;
    worker.operators = answer.profile.operators;
  }
  end_step(update);
}

void SupervisorMachine::end_step(const Update& update) {
  progress_ = progress_after(update, samples_taken_, step_.tokens > 0);
  step_.seconds = now_ - std::exchange(last_step_ended_at_, now_);
  announce(step_);
  const bool whole_run = request_->kind == Request::Kind::Train;
  if (!whole_run) reply_.result = step_;

  if (non_finite_steps_ >= max_non_finite_steps) return stop_diverged();
  const int64_t steps_left = std::max<int64_t>(0, topology_.train.steps - progress_.step);
  const bool evaluates = evaluates_after(progress_.step);
  if (whole_run && (steps_left == 0 || signalled_)) {
    // A resumed run must have seen the evaluations that an unbroken one sees.
    return plan_checkpoint_and_evaluation(false, evaluates && tracks_best());
  }
  if (const auto offload = job_.correct_offload ? job_.correct_offload(step_) : std::nullopt) {
    agenda_.emplace_back(SetOffload{*offload});
  }
  plan_checkpoint_and_evaluation(
      due(progress_.step, topology_.checkpoint.every) && non_finite_steps_ == 0, evaluates);
  // A move that was chosen while this step ran ahead is still to come.
  const auto is_move = [](const Order& order) { return std::holds_alternative<Move>(order); };
  if (!job_.rebalance || std::ranges::any_of(agenda_, is_move)) return;
  if (const auto better = job_.rebalance(layout_, step_, steps_left)) {
    agenda_.emplace_back(Move{better->blocks, better->recompute});
  }
}

// A checkpoint is the more urgent, unless it is to record the evaluation.
void SupervisorMachine::plan_checkpoint_and_evaluation(bool saves, bool evaluates) {
  if (evaluates && tracks_best()) agenda_.emplace_back(evaluation_from(0));
  if (saves) agenda_.emplace_back(Save{progress_.step});
  if (evaluates && !tracks_best()) agenda_.emplace_back(evaluation_from(0));
}

void SupervisorMachine::judge(const EvalEvent& evaluation) {
  const int64_t step = evaluation.step;
  if (!progress_.best.note(step, evaluation.loss, due(step, topology_.train.eval_every))) return;
  if (!topology_.checkpoint.keep_best) return;
  best_is_unmarked_ = true;
  const auto is_save = [](const Order& order) { return std::holds_alternative<Save>(order); };
  if (saved_step_ != step && std::ranges::none_of(agenda_, is_save))
    agenda_.emplace_front(Save{step});
  keep_best_if_published();
}

void SupervisorMachine::keep_best_if_published() {
  if (!best_is_unmarked_ || checkpoint_ || saved_step_ < progress_.best.step) return;
  best_is_unmarked_ = false;
  commands_.emplace_back(KeepBest{progress_.best.step});
  // The best before it may have stayed only for being that.
  if (!untried_step_ && non_finite_steps_ == 0) commands_.emplace_back(Retire{*saved_step_});
}

void SupervisorMachine::conclude(const Evaluate& evaluate) {
  if (evaluate.first_sample == 0) evaluated_ = {};  // a stop may have cut the last one short
  add(evaluated_, total());
  if (evaluate.predicts) {
    std::ranges::move(callers_.tell(join_predictions(evaluate, progress_.step, answers_)),
                      std::back_inserter(commands_));
  }
  if (const int64_t next = evaluate.first_sample + evaluate.samples; next < samples_to_evaluate()) {
    // After a signal the checkpoint is urgent, and the rest of an evaluation is not.
    if (closing_ || !signalled_ || tracks_best()) agenda_.emplace_front(evaluation_from(next));
    return;
  }
  if (evaluate.of_reference) return;
  const Tally tally = evaluated_;
  const double loss = mean_of(tally.loss, tally);
  // A model that does not count its right answers reports a negative number.
  const double accuracy =
      per_token(static_cast<double>(tally.correct), tally.correct < 0 ? 0 : tally.scored);
  const double perplexity =
      job_.metrics ? std::numeric_limits<double>::quiet_NaN() : std::exp(loss);
  const EvalEvent result{progress_.step, loss,         perplexity,
                         accuracy,       tally.scored, metrics_of(tally)};
  announce(result);
  if (request_->kind == Request::Kind::Evaluate) reply_.result = result;
  if (!evaluates_handed()) evaluated_step_ = progress_.step;
  if (request_->kind != Request::Kind::Evaluate && tracks_best()) judge(result);
}

void SupervisorMachine::conclude(const Decode& decode) {
  const int64_t token = total().next_token;
  reply_.tokens.push_back(token);
  std::ranges::move(callers_.tell(Generated{token}), std::back_inserter(commands_));
  const bool ends = std::ranges::find(job_.stop_tokens, token) != job_.stop_tokens.end();
  if (ends || decode.generated + 1 >= decode.sampling.max_new_tokens) return;
  Decode next{{token}, decode.generated + 1, decode.sampling};
  // This token makes the text a long one for LongRoPE, which changes all that the caches hold.
  if (std::ssize(request_->prompt) + decode.generated == job_.short_positions) {
    next.restarts = true;
    next.tokens = request_->prompt;
    next.tokens.insert(next.tokens.end(), reply_.tokens.begin(), reply_.tokens.end());
  }
  agenda_.emplace_back(std::move(next));
}

void SupervisorMachine::conclude(const Save& /*save*/) {
  checkpoint_->stall_seconds = now_ - order_given_at_;
  publish_if_whole();
}

void SupervisorMachine::conclude(const Move& move) {
  announce(RebalanceEvent{progress_.step, layout_.blocks, move.blocks, now_ - order_given_at_});
  layout_.blocks = move.blocks;
  layout_.recompute = move.recompute;
}

void SupervisorMachine::conclude(const Export& /*order*/) {
  if (std::ranges::all_of(answers_, &std::string::empty, &Done::receipt)) {
    commands_.emplace_back(FinishExport{progress_.step});
    return;
  }
  IndexExport index;
  for (Done& answer : answers_) index.receipts.push_back(std::exchange(answer.receipt, {}));
  commands_.emplace_back(std::move(index));
  agenda_.emplace_front(Export{.joins = true});
}

void SupervisorMachine::publish_if_whole() {
  if (checkpoint_->stall_seconds && checkpoint_->parts == layout_.workers()) {
    commands_.emplace_back(checkpoint_->publish);
  }
}

// A finite step may ruin the weights, and only the next one shows it.
int SupervisorMachine::checkpoints_to_keep() const {
  if (non_finite_steps_ > 0) return std::numeric_limits<int>::max();
  return closing_ ? topology_.checkpoint.keep : std::max(topology_.checkpoint.keep, 2);
}

void SupervisorMachine::retire_if_sound() {
  if (checkpoint_ || !untried_step_) return;
  if (last_finite_step_ <= *untried_step_ && (!closing_ || non_finite_steps_ > 0)) return;
  commands_.emplace_back(Retire{*std::exchange(untried_step_, std::nullopt)});
}

void SupervisorMachine::stop_diverged() {
  stop(Stop::Reason::Failed,
       fmt::format("the gradient norm was not finite in steps {} to {}, so the run has diverged, "
                   "and these weights are not saved; lower optimizer.lr, or check the data and "
                   "the weights{}",
                   progress_.step - non_finite_steps_ + 1, progress_.step,
                   progress_.loss_scale ? R"(. A model whose activations pass 65504 needs )"
                                          R"(train.precision = "bf16" or "fp32")"
                                        : ""));
}

void SupervisorMachine::announce(const Event& event) {
  commands_.emplace_back(event);
  for (Envelope& envelope : callers_.tell(event)) commands_.emplace_back(std::move(envelope));
}

void SupervisorMachine::stop(Stop::Reason reason, const std::string& text) {
  stopped_ = true;
  // A program that only looked at a crashed run's state must not cost it those steps.
  const bool only_looked = job_.checkpoint_before_snapshot && saved_step_ != progress_.step;
  const bool frees_snapshots = reason == Stop::Reason::Left && !left_by_exception_ && !only_looked;
  for (int rank = 0; rank < layout_.ranks; ++rank) {
    commands_.emplace_back(Envelope{{Role::Client, rank}, Stop{reason, text, frees_snapshots}});
  }
}

double SupervisorMachine::mean_of(double sum, const Tally& tally) const {
  return per_token(sum, job_.metrics ? tally.terms : tally.scored);
}

std::vector<Metric> SupervisorMachine::metrics_of(const Tally& tally) const {
  std::vector<Metric> metrics;
  metrics.reserve(tally.metrics.size());
  for (size_t index = 0; index < tally.metrics.size(); ++index) {
    metrics.push_back({job_.metrics.value().at(index), mean_of(tally.metrics[index], tally)});
  }
  return metrics;
}

Tally SupervisorMachine::total() const {
  Tally sum;
  for (const Done& answer : answers_) add(sum, answer.tally);
  return sum;
}

}  // namespace actorpp::protocol
