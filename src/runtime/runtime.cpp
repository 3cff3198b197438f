#include "actorpp/runtime.hpp"

#include <tuple>
#include <utility>

#include "ops/buffer_pool.hpp"
#include "runtime/state.hpp"

namespace actorpp {

using Kind = protocol::Request::Kind;

Runtime::Runtime(const Topology& topology, RuntimeOptions options)
    : Runtime(topology, Communicator(), std::move(options)) {}

Runtime::Runtime(const Topology& topology, const Communicator& ranks, RuntimeOptions options)
    : state_(std::make_unique<State>(topology, std::nullopt, ranks, std::move(options))) {}

Runtime::Runtime(const Topology& topology, Model model, Data data, RuntimeOptions options)
    : Runtime(topology, std::move(model), std::move(data), Communicator(), std::move(options)) {}

Runtime::Runtime(const Topology& topology, Model model, Data data, const Communicator& ranks,
                 RuntimeOptions options)
    : state_(std::make_unique<State>(topology, OwnModel{std::move(model), std::move(data)}, ranks,
                                     std::move(options))) {}

Runtime::Runtime(Runtime&&) noexcept = default;

Runtime& Runtime::operator=(Runtime&& other) noexcept {
  Runtime replaced(std::move(other));
  state_.swap(replaced.state_);
  return *this;
}

// A stuck worker's thread cannot be ended, so what it uses stays until the process ends.
Runtime::~Runtime() {
  if (state_ && state_->is_stuck()) std::ignore = state_.release();
}

EndEvent Runtime::train() { return state_->train(false); }
EndEvent Runtime::train(const std::atomic<bool>& stop) { return state_->train(stop); }

StepEvent Runtime::step() { return std::get<StepEvent>(state_->call_on(Kind::Step, nullptr)); }

StepEvent Runtime::step(const Batch& batch) {
  return std::get<StepEvent>(state_->call_on(Kind::Step, &batch));
}

StepEvent Runtime::backward() {
  return std::get<StepEvent>(state_->call_on(Kind::Backward, nullptr));
}

StepEvent Runtime::backward(const Batch& batch) {
  return std::get<StepEvent>(state_->call_on(Kind::Backward, &batch));
}

StepEvent Runtime::update() {
  return std::get<StepEvent>(state_->call({.kind = Kind::Update}).reply.result);
}

EndEvent Runtime::finish() {
  return std::get<EndEvent>(state_->call({.kind = Kind::Finish}).reply.result);
}

EvalEvent Runtime::evaluate() {
  return std::get<EvalEvent>(state_->call_on(Kind::Evaluate, nullptr));
}

EvalEvent Runtime::evaluate(const Batch& batch) {
  return std::get<EvalEvent>(state_->call_on(Kind::Evaluate, &batch));
}

std::filesystem::path Runtime::save() {
  if (!state_->startup().has_folder()) {
    topology().refuse("output.dir", "is not set; name a folder for save() to write to");
  }
  state_->call({.kind = Kind::Save});
  return checkpoint_folder(topology().output.dir, steps_taken());
}

void Runtime::set_learning_rate(std::optional<double> lr) { state_->set_learning_rate(lr); }
void Runtime::on_event(Callback callback) { state_->add_callback(std::move(callback)); }

void Runtime::on_prediction(std::function<void(const Prediction&)> callback) {
  state_->add_prediction_callback(std::move(callback));
}

void Runtime::on_token(std::function<void(int64_t)> callback) {
  state_->add_token_callback(std::move(callback));
}

void Runtime::on_text(std::function<void(const std::string&)> callback) {
  state_->add_text_callback(std::move(callback));
}

int64_t Runtime::steps_taken() const { return state_->steps_taken(); }
const Topology& Runtime::topology() const { return state_->startup().topology(); }
int Runtime::rank() const { return state_->session().rank(); }
int Runtime::ranks() const { return state_->session().ranks(); }

void use_pooled_allocator() { ops::use_pooled_cpu_allocator(); }

}  // namespace actorpp
