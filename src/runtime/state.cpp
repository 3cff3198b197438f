#include "runtime/state.hpp"

#include <fmt/format.h>

#include <c10/util/ScopeExit.h>
#include <cmath>
#include <exception>
#include <utility>

#include "data/batches.hpp"
#include "device/failure.hpp"
#include "modules/bind.hpp"
#include "objective/objective.hpp"
#include "plan/resolve/resolve.hpp"
#include "protocol/callers.hpp"
#include "protocol/learning_rate.hpp"
#include "runtime/memory_limit.hpp"
#include "runtime/snapshot_start.hpp"
#include "runtime/weights.hpp"

namespace actorpp {
namespace {

using protocol::call_name;

/// A bad timeout is refused later, by all ranks together, so connecting them uses the default.
double usable_timeout(const Topology& topology) {
  const double seconds = topology.supervisor.timeout_seconds;
  return seconds > 0 && seconds <= 1e6 ? seconds : Topology::Supervisor().timeout_seconds;
}

}  // namespace

Runtime::State::State(const Topology& topology, std::optional<OwnModel> own,
                      const Communicator& ranks, RuntimeOptions options)
    : options_(std::move(options)),
      session_(ranks, usable_timeout(topology), options_, [this] { leave("called MPI_Finalize"); }),
      exceptions_at_start_(std::uncaught_exceptions()) {
  const bool training = !options_.inference;
  Topology checked = checked_topology(session_, topology, own.has_value(), training);
  session_.together([&] {
    if (options_.optimizer && !options_.optimizer->update) {
      throw InputError("RuntimeOptions::optimizer has no update; give it a function");
    }
    const std::filesystem::path& folder = checked.output.dir;
    if (training && session_.first() && !folder.empty()) lock_.emplace(folder, session_.notify());
  });
  startup_ = start_up(session_, std::move(checked), std::move(own), options_);

  Assignment& assignment = startup_.setup.assignment;
  Supervision& supervision = startup_.setup.supervision;
  assignment.training = training;
  assignment.optimizer = options_.optimizer;
  session_.together([&] { choose_objective(); });
  apply_memory_limit(session_, startup_);
  if (training) assignment.train_data = open_data(session_, startup_, DataUse::Train);
  assignment.eval_data = open_data(session_, startup_, DataUse::Eval);
  supervision.job.eval_samples = assignment.eval_data ? assignment.eval_data->samples() : 0;
  supervision.job.stop_tokens = startup_.inputs.stop_tokens();
  supervision.job.short_positions = startup_.model->short_positions;
  if (training) {
    resolve_run(session_, startup_, options_.rebalancer);
    found_ = find_start(session_, startup_, options_);
    set_up_snapshots(session_, startup_, options_.overwrite, !found_.finished.empty());
  } else {
    weights_used_ = use_latest_weights(session_, startup_);
    startup_.topology() = with_layout(startup_.topology(), startup_.layout());
  }
  steps_taken_ = supervision.job.start.step;
  std::vector<Reference> references = find_references();

  assignment.train_data = train_data_ = std::make_shared<DataOrBatch>(assignment.train_data);
  assignment.eval_data = eval_data_ = std::make_shared<DataOrBatch>(assignment.eval_data);
  recorder_.emplace(startup_, options_);
  supervision.on_event = [this](const Event& event) { recorder_->record(event); };
  job_.emplace(startup_.setup, session_.transport(), session_.mailbox(), [this] {
    recorder_.reset();
    lock_.reset();
    session_.close();
  });
  for (Reference& reference : references) complete(reference);
}

void Runtime::State::choose_objective() {
  std::optional<Objective>& objective = startup_.setup.assignment.objective;
  const Topology& topology = startup_.topology();
  if (topology.train.objective == Topology::Objective::Dpo)
    objective = dpo_objective(topology.dpo.beta);
  if (options_.objective) objective = options_.objective;
  if (!objective) return;
  if (startup_.own) {
    throw InputError("RuntimeOptions::objective: is only for the built-in models; use Model::loss");
  }
  if (startup_.model->transformers) {
    throw InputError("RuntimeOptions::objective: is not for transformers' own layers; remove it");
  }
  check_objective(*objective);
  startup_.setup.supervision.job.metrics = objective->metrics;
}

std::vector<Reference> Runtime::State::find_references() {
  std::vector<Reference> references;
  Assignment& assignment = startup_.setup.assignment;
  if (!assignment.objective || !assignment.objective->uses_reference) return references;
  const protocol::Job& job = startup_.setup.supervision.job;
  const Topology::Train& train = startup_.topology().train;
  const auto add = [&](std::shared_ptr<const Samples>& data, SampleRange needed) {
    data = references.emplace_back(session_, startup_, data, needed).data();
  };
  if (assignment.training && startup_.has_data(DataUse::Train) && found_.finished.empty()) {
    const int64_t most_steps = std::numeric_limits<int64_t>::max() / 4 / train.batch_size;
    add(assignment.train_data,
        {job.start.cursor,
         std::clamp<int64_t>(train.steps - job.start.step, 0, most_steps) * train.batch_size});
  }
  if (startup_.has_data(DataUse::Eval)) add(assignment.eval_data, {0, job.eval_samples});
  return references;
}

void Runtime::State::complete(Reference& reference) {
  if (reference.missing_count() > 0) {
    Job::Meanwhile meanwhile;
    if (session_.first()) meanwhile.on_prediction = std::bind_front(&Reference::note, &reference);
    eval_data_->hand_in(reference.missing());
    job_->call({.kind = Kind::Reference, .handed = reference.missing_count()}, meanwhile);
    eval_data_->hand_in(nullptr);
  }
  reference.adopt(from_first([&] { return reference.figures(); }));
}

Runtime::State::~State() {
  leave(std::uncaught_exceptions() > exceptions_at_start_ ? "left its Runtime by an exception"
                                                          : "destroyed its Runtime");
}

void Runtime::State::leave(const std::string& how) {
  if (is_stuck()) return;
  const std::string failure =
      job_->leave(fmt::format("rank {} {}, which ends it on every rank", session_.rank(), how),
                  std::uncaught_exceptions() > exceptions_at_start_);
  if (!failure.empty()) failure_in([&] { session_.notify()(failure); });
}

void Runtime::State::admit(Kind kind) const {
  const std::string name = call_name(kind);
  refuse_within_callback(name);
  const bool reads = kind == Kind::Evaluate || kind == Kind::Generate || kind == Kind::Parameter;
  if (options_.inference && !reads) {
    throw InputError(name + ": this Runtime does not train, as RuntimeOptions::inference is set");
  }
  const bool needs_gradients = kind == Kind::Update || kind == Kind::Gradient;
  if (needs_gradients && !has_gradients_) {
    throw InputError(name + ": there are no gradients; call backward() first");
  }
  if (has_gradients_ && !needs_gradients && kind != Kind::Parameter) {
    throw InputError(name + ": a step is half taken; call update() first");
  }
  if (!found_.has_weights && kind != Kind::Train) {
    startup_.topology().refuse(
        "output.dir", fmt::format("{} holds a finished run but no checkpoint of its last step, "
                                  "which {} needs; name a new folder",
                                  startup_.topology().output.dir.string(), name));
  }
}

Job::Answer Runtime::State::call(protocol::Request request, const std::atomic<bool>* stop) {
  const Kind kind = request.kind;
  admit(kind);
  if (!weights_used_.empty()) session_.notify()("using " + std::exchange(weights_used_, {}));
  request.lr = lr_;
  Job::Answer answer = job_->call(std::move(request), listening(stop));
  steps_taken_ = answer.reply.step;
  if (kind == Kind::Backward || kind == Kind::Update) has_gradients_ = kind == Kind::Backward;
  if (kind == Kind::Backward || kind == Kind::Step) found_.finished.clear();
  return answer;
}

template <class Argument>
std::function<void(const Argument&)> Runtime::State::telling_all(
    const std::vector<std::function<void(const Argument&)>>& callbacks) {
  if (callbacks.empty()) return nullptr;
  return [this, &callbacks](const Argument& argument) {
    within_callback_ = true;
    const std::string failure = failure_in([&] {
      for (const auto& callback : callbacks) callback(argument);
    });
    within_callback_ = false;
    if (!failure.empty()) throw RunError(failure);
  };
}

Job::Meanwhile Runtime::State::listening(const std::atomic<bool>* stop) {
  return {telling_all(callbacks_), stop, telling_all(prediction_callbacks_),
          telling_all(token_callbacks_)};
}

Event Runtime::State::call_on(Kind kind, const Batch* batch) {
  admit(kind);
  const Topology& topology = startup_.topology();
  const bool evaluates = kind == Kind::Evaluate;
  const bool rate_ends =
      learning_rate(topology.optimizer, steps_taken_ + 1, topology.train.steps) == 0 &&
      topology.optimizer.schedule != Topology::RateSchedule::Step && topology.optimizer.lr > 0 &&
      steps_taken_ >= warmup_steps(topology.optimizer, topology.train.steps);
  if (!evaluates && rate_ends && !lr_ && steps_taken_ >= topology.train.steps) {
    topology.refuse("train.steps", fmt::format("optimizer.schedule ended with step {}; raise it, "
                                               "or call set_learning_rate()",
                                               topology.train.steps));
  }
  const std::optional<Objective>& objective = startup_.setup.assignment.objective;
  const bool uses_reference = objective && objective->uses_reference;
  if (batch != nullptr && (uses_reference || startup_.model->sequences > 1)) {
    throw InputError(call_name(kind) +
                     ": an objective with pairs or a reference takes no batch; name "
                     "the records in data.train or data.eval");
  }
  if (uses_reference && !evaluates &&
      (steps_taken_ >= topology.train.steps || !found_.finished.empty())) {
    topology.refuse(
        "train.steps",
        fmt::format("the reference has scored the samples up to step {}; raise it", steps_taken_));
  }
  std::shared_ptr<const Samples> handed;
  if (batch == nullptr) {
    require_data(evaluates ? DataUse::Eval : DataUse::Train);
  } else {
    handed = startup_.own ? bind_batch(startup_.own->model, *batch)
                          : bind_tokens(*startup_.model, topology.data.seq_len, *batch);
  }
  DataOrBatch& samples = evaluates ? *eval_data_ : *train_data_;
  samples.hand_in(handed);
  Job::Answer answer =
      call({.kind = kind, .handed = handed ? std::optional(handed->samples()) : std::nullopt});
  samples.hand_in(nullptr);
  return std::move(answer.reply.result);
}

EndEvent Runtime::State::train(const std::atomic<bool>& stop) {
  admit(Kind::Train);
  require_data(DataUse::Train);
  if (found_.finished.empty()) {
    return std::get<EndEvent>(call({.kind = Kind::Train}, &stop).reply.result);
  }
  if (session_.first() && options_.console != nullptr) {
    *options_.console << found_.finished + "\n" << std::flush;
  }
  return {steps_taken_};
}

std::string Runtime::State::from_first(const std::function<std::string()>& work) {
  std::string outcome = session_.first() ? outcome_of(work) : "";
  return answer_in(job_->call({.kind = Kind::Share}, listening(), std::move(outcome)).reply.note);
}

void Runtime::State::set_learning_rate(std::optional<double> lr) {
  refuse_within_callback("set_learning_rate()");
  if (lr && !(*lr >= 0 && std::isfinite(*lr))) {
    throw InputError(fmt::format("set_learning_rate(): {} is no rate; give 0 or more", *lr));
  }
  lr_ = lr;
}

void Runtime::State::add_callback(Callback callback) {
  refuse_within_callback("on_event()");
  if (callback) callbacks_.push_back(std::move(callback));
}

void Runtime::State::add_prediction_callback(std::function<void(const Prediction&)> callback) {
  refuse_within_callback("on_prediction()");
  if (startup_.own) {
    throw InputError(
        "on_prediction(): only a built-in model predicts tokens; with your own layers, keep what "
        "you "
        "need in your loss");
  }
  if (callback) prediction_callbacks_.push_back(std::move(callback));
}

void Runtime::State::add_token_callback(std::function<void(int64_t)> callback) {
  refuse_within_callback("on_token()");
  if (callback) token_callbacks_.emplace_back(std::move(callback));
}

void Runtime::State::add_text_callback(std::function<void(const std::string&)> callback) {
  refuse_within_callback("on_text()");
  if (callback) text_callbacks_.push_back(std::move(callback));
}

void Runtime::State::tell_text(const std::string& more) {
  if (!more.empty()) telling_all(text_callbacks_)(more);
}

std::vector<int64_t> Runtime::State::generate(protocol::Request request,
                                              const std::function<void(const int64_t&)>& on_token) {
  const auto users = token_callbacks_;
  const auto restore = c10::make_scope_exit([&] { token_callbacks_ = users; });
  if (on_token) token_callbacks_.push_back(on_token);
  return call(std::move(request)).reply.tokens;
}

void Runtime::State::refuse_within_callback(const std::string& name) const {
  if (!within_callback_) return;
  throw InputError(name + ": cannot be called from a callback; call it between step()s");
}

void Runtime::State::require_data(DataUse use) const {
  if (startup_.has_data(use)) return;
  if (!startup_.own) require_data_files(startup_.topology(), use);
  throw InputError(fmt::format("Data::{} is empty; give a DataSource, or hand in a batch",
                               use == DataUse::Train ? "train" : "eval"));
}

}  // namespace actorpp
