#include "engine/worker.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "actorpp/error.hpp"
#include "base/overloaded.hpp"
#include "base/value_names.hpp"
#include "comm/nccl_backend.hpp"
#include "device/cuda_module.hpp"
#include "device/failure.hpp"
#include "engine/fp8_group.hpp"
#include "engine/fp8_transfer.hpp"
#include "spec/loss_chunks.hpp"

namespace actorpp {
namespace {

using namespace protocol;
using State = ProgressMonitor::State;
namespace names = value_names;

}  // namespace

Worker::Worker(const Assignment& assignment, std::shared_ptr<const Placement> placement, int index,
               WorkerContext context, MemoryTracker& tracker)
    : assignment_(assignment),
      index_(index),
      stage_(placement->layout().stage_of(index)),
      context_(std::move(context)),
      tracker_(tracker),
      device_(device_of(at::Device(placement->layout().devices[index]))),
      stream_(device_.make_stream(Device::Priority::Compute)),
      machine_(index, std::move(placement), assignment.topology.parallel.offload,
               assignment.backend),
      backend_(make_backend()),
      tensor_group_(make_group(GroupKind::Tensor)),
      context_group_(make_group(GroupKind::Context)),
      expert_group_(make_group(GroupKind::Expert)),
      data_parallel_groups_(make_data_parallel_groups()),
      timer_(*stream_, context_.now),
      engine_({assignment, machine_.sharding(), *backend_, data_parallel_groups_, *stream_, timer_,
               *context_.monitor, tracker, [this](const auto& done) { run_until(done); }}) {
  if (assignment.snapshots)
    snapshots_.emplace(assignment, context_, device_, index, layout().workers());
}

// No order waits for an update, so the device may still be at the last one.
Worker::~Worker() {
  if (order<Update>() != nullptr) failure_in([&] { stream_->finish(); });
}

std::unique_ptr<CommBackend> Worker::make_backend() const {
  const Topology& topology = assignment_.topology;
  if (assignment_.backend != Backend::Nccl) {
    return std::make_unique<CommBackend>(context_, *stream_, assignment_.mpi_groups);
  }
  NcclOptions options{.native = topology.parallel.collectives != Topology::Collectives::Ordered};
  options.opening_seconds = std::max(options.opening_seconds, topology.supervisor.timeout_seconds);
  return make_nccl_backend(context_, *stream_, cuda_module().nccl(), layout(), index_, options);
}

DataParallelGroups Worker::make_data_parallel_groups() const {
  DataParallelGroups groups{make_group(GroupKind::DataParallel)};
  if (layout().expert > 1) groups.experts = make_group(GroupKind::ExpertDataParallel);
  return groups;
}

WorkerGroup Worker::make_group(GroupKind kind) const {
  const GroupSpec spec = mesh_group(layout(), index_, kind);
  if (spec.size() == 1) return {};
  WorkerGroup group{backend_->make_group(spec)};
  if (assignment_.topology.fp8.collectives) group.in_fp8 = make_fp8_group(*group.exact, *stream_);
  return group;
}

bool Worker::work() {
  std::optional<Task> task = failed_ ? std::nullopt : machine_.next();
  if (!task) {
    const Instruction* waiting = failed_ ? nullptr : machine_.upcoming();
    if (waiting != nullptr) context_.monitor->enter(*waiting, State::WaitingForMessage);
    return false;
  }
  try {
    stream_->enter();
    run(std::move(*task));
  } catch (const JobEnded&) {
    failed_ = true;
  } catch (const std::exception& error) {
    failed_ = true;
    const bool refused = dynamic_cast<const InputError*>(&error) != nullptr;
    report(where(), error, refused && order<Prepare>() != nullptr);
  }
  return true;
}

void Worker::run(Task task) {
  context_.monitor->enter(task.instruction, State::Running);
  const ModelSpec& model = machine_.placement()->model();
  const auto profiled = profiler_ ? profiler_->observe(task.instruction) : nullptr;
  std::visit(
      Overloaded{[&](const Begin&) { begin(); },
                 [&](const Compute& compute) {
                   if (compute.begins) begin_action(compute.action);
                   engine_.compute(compute, pass_context_, direction(compute.action).values);
                   if (compute.ends) end_action(compute.action);
                 },
                 [&](const Overlapped& pair) {
                   const std::array both = {pair.forward, pair.backward};
                   for (const Compute& each : both) {
                     if (each.begins) begin_action(each.action);
                   }
                   engine_.compute(pair, pass_context_, direction(false).values,
                                   direction(true).values);
                   for (const Compute& each : both) {
                     if (each.ends) end_action(each.action);
                   }
                 },
                 [&](const Send& send) {
                   Values values = std::exchange(direction(send.input.backward).values, {});
                   if (send.stage != stage_) values = compress(values, send.input.backward, model);
                   backend_->send(send.stage, {machine_.address_of(send.stage), send.input},
                                  std::move(values));
                 },
                 [&](const Receive& receive) {
                   backend_->receive(receive.stage, *task.input);
                   received_.emplace(receive.input, std::move(*task.input));
                 },
                 [&](const Unshard& each) { engine_.gatherer().run(each); },
                 [&](const WaitUnshard& each) { engine_.gatherer().run(each); },
                 [&](const Reshard& each) { engine_.gatherer().run(each); },
                 [&](const AllocateGradient& each) { engine_.reducer().run(each); },
                 [&](const ReduceGradient& each) { engine_.reducer().run(each); },
                 [&](const WaitReduce& each) { engine_.reducer().run(each); },
                 [&](const SumUses& each) { engine_.reducer().run(each); },
                 [&](const GradientNorm&) {
                   norm_shards_ = machine_.sharding().norm_shards(*machine_.placement());
                   if (!norm_shards_.empty())
                     squares_ = download(engine_.reducer().squares(norm_shards_));
                 },
                 [&](const OptimizerStep&) { step_optimizer(); },
                 [&](const Validate&) { validate(std::get<Verdict>(task.input->message)); },
                 [&](const SendBucket& send) {
                   Values state = engine_.buckets().at(send.bucket).give();
                   context_.post({machine_.address_of(send.stage), Handover{send.bucket},
                                  to_payload(std::move(state), stream_->record_event())});
                 },
                 [&](const ReceiveBucket& receive) {
                   engine_.buckets().at(receive.bucket).take(unload(task.input->payload, *stream_));
                 },
                 [&](const Finish&) { finish(); }},
      task.instruction);
}

void Worker::run_until(const std::function<bool()>& done) {
  const WorkerProgress within = context_.monitor->host();
  while (!done()) {
    std::optional<Task> task = machine_.next();
    if (!task || std::holds_alternative<Compute>(task->instruction) ||
        std::holds_alternative<Overlapped>(task->instruction) ||
        std::holds_alternative<Finish>(task->instruction)) {
      throw std::logic_error(
          "a layer asked for rows of a matrix that its program does not give it");
    }
    run(std::move(*task));
  }
  context_.monitor->enter(within.instruction, State::Running);
  context_.monitor->enter_layer(within.layer);
}

void Worker::begin() {
  done_ = {.worker = index_};
  idle_since_ = context_.now();
  std::visit(Overloaded{[&](const Prepare& each) { prepare(each); },
                        [&](const Train& train) {
                          follow_trace(train.step);
                          if (train.with_operators) profiler_.emplace(timer_);
                          done_.notice = engine_.begin_step(train.step);
                          begin_passes(Mode::Train, train.step);
                          pass_context_.loss_scale = train.loss_scale;

                          pass_context_.expert_counter = &expert_counter_;
                        },
                        [&](const Evaluate& evaluate) {
                          begin_passes(Mode::Evaluate, 0);
                          if (evaluate.of_reference) pass_context_.objective = nullptr;
                        },
                        [&](const Decode& decode) {
                          if (decode.restarts) engine_.forget_decoding();
                          begin_passes(Mode::Decode, 0);
                        },
                        [&](const Save& each) { save(each.step); },
                        [&](const Move&) {
                          finish_snapshot();
                          expert_counter_.clear();
                          engine_.place(machine_.placement());
                        },
                        [&](const SetOffload&) {
                          finish_snapshot();
                          // Uploads from the host buffers that are about to be freed must have
                          // ended.
                          stream_->finish();
                          engine_.apply_offload();
                        },
                        [&](const Export& each) { export_weights(each); }, [](const auto&) {}},
             machine_.order());
}

void Worker::begin_passes(Mode mode, int64_t step) {
  pass_context_ = {
      .mode = mode,
      .seed = assignment_.topology.train.seed,
      .step = step,
      // Decoding gathers logits, whose order fp8 would change.
      .tensor_group = mode == Mode::Decode ? tensor_group_.exact.get() : tensor_group_.get(),
      .context_group = context_group_.get(),
      .sequence_mode = layout().sequence_mode,
      .last_replica = layout().index(index_, replica_axes) + 1 == layout().replicas,
      .chunk_logits = stream_->device().is_cpu() ? 0 : loss_chunk_logits,
      .predicts = mode == Mode::Evaluate && order<Evaluate>()->predicts,
      .expert_group = mode == Mode::Decode ? expert_group_.exact.get() : expert_group_.get(),
      .objective = assignment_.objective ? &*assignment_.objective : nullptr,
      .pairs = assignment_.topology.train.objective == Topology::Objective::Dpo};
  if (layout().schedule.stage_of_piece.front() == stage_) {
    feed_.emplace(assignment_, *machine_.placement(), index_, machine_.order());
    done_.tally.terms = layout().pipeline_group_of(index_) == 0 ? feed_->terms() : 0;
  }
}

void Worker::begin_action(const Action& action) {
  const bool joins_pair = std::ranges::any_of(
      directions_, [](const Direction& each) { return each.running.has_value(); });
  Values& values = (direction(action) = {action}).values;
  // Before the stamp, so that the device's wait for the input does not count as work.
  if (action.kind != ActionKind::BackwardWeight) {
    if (const auto input = received_.extract(input_of(action))) {
      values = expand(unload(input.mapped().payload, *stream_), machine_.placement()->model());
      if (!joins_pair) input_sent_at_ = input.mapped().sent_at;
    }
  }
  if (!joins_pair) {
    span_range_ = device_.name_range(to_string(action));
    span_begin_ = timer_.stamp();
  }
  if (action.kind != ActionKind::Forward || action.piece > 0) return;
  values = feed_->microbatch(action.microbatch);
  const Value* tokens = values.find(names::tokens);
  if (tokens != nullptr) done_.tally.input_tokens += tokens->tensor.numel();
}

void Worker::end_action(const Action& action) {
  const bool is_last_piece = action.piece + 1 == layout().schedule.pieces();
  Values& values = direction(action).values;
  if (action.kind == ActionKind::Forward && is_last_piece && !values.empty()) {
    const Values outputs = std::exchange(values, {});
    if (const auto* decode = order<Decode>()) {
      done_.tally.next_token =
          choose_token(outputs.at(names::logits), decode->sampling, decode->generated);
    } else {
      losses_.push_back(download(outputs.at(names::loss)));
      if (const Value* balance = outputs.find(names::balance_loss)) {
        balance_losses_.push_back(download(balance->tensor));
      }
      if (const Value* metrics = outputs.find(names::metrics))
        metrics_.push_back(download(metrics->tensor));
      done_.tally.scored += outputs.at(names::scored).item<int64_t>();
      if (order<Evaluate>() != nullptr) corrects_.push_back(download(outputs.at(names::correct)));
      if (layout().index(index_, Axis::Tensor) == 0) predictions_.add(outputs);
    }
  }
  const auto sent_at = std::exchange(input_sent_at_, std::nullopt);
  timer_.note(span_begin_, [this, action, sent_at](double begin, double end) {
    WorkerProfile& profile = done_.profile;
    profile.compute_seconds += end - begin;
    if (sent_at) profile.transfer_seconds += std::max(0.0, begin - std::max(idle_since_, *sent_at));
    idle_since_ = end;
    const auto* train = order<Train>();
    if (train != nullptr && train->with_spans) profile.spans.push_back({action, begin, end});
  });
  direction(action).running.reset();
  if (direction(action.kind == ActionKind::Forward).running) {
    span_begin_ = timer_.stamp();
  } else {
    span_range_.reset();
  }
}

void Worker::finish() {
  backend_->finish_sends();
  if (order<Train>() != nullptr) {
    expert_counter_.end_step();
    finish_snapshot();  // the supervisor holds the update back until then
  }
  // A step's one wait for the device is for the loss and the norm. The next step queues up behind
  // the update.
  if (order<Update>() == nullptr || profiler_) timer_.settle();
  backend_->check_results();
  Tally& tally = done_.tally;
  for (const at::Tensor& loss : std::exchange(losses_, {})) tally.loss += loss.item<double>();
  for (const at::Tensor& each : std::exchange(corrects_, {})) tally.correct += each.item<int64_t>();
  for (const at::Tensor& loss : std::exchange(balance_losses_, {})) {
    tally.balance_loss += loss.item<double>();
  }
  for (const at::Tensor& sums : std::exchange(metrics_, {})) {
    tally.add_metrics({sums.const_data_ptr<double>(), static_cast<size_t>(sums.numel())});
  }
  done_.expert_load = expert_counter_.take();
  for (const NormShard& shard : std::exchange(norm_shards_, {})) {
    done_.squares.push_back({shard, squares_.const_data_ptr<double>()[done_.squares.size()]});
  }
  // All tensor-parallel workers have the same figures.
  if (layout().index(index_, Axis::Tensor) > 0) tally = {};
  done_.predictions = predictions_.take();
  if (profiler_) done_.profile.operators = profiler_->operators();
  if (order<Update>() != nullptr) profiler_.reset();
  if (order<Move>() != nullptr) engine_.settle();
  feed_.reset();
  directions_ = {};
  received_.clear();
  const auto* train = order<Train>();
  if (train == nullptr || train->assumed) done_.profile.update_seconds = update_seconds_;
  done_.profile.peak_memory_bytes = device_.peak_memory_bytes();
  done_.profile.held = tracker_.peaks();
  std::vector<LayerSeconds> layers = engine_.take_layer_seconds();
  if (train != nullptr) {
    done_.profile.layers = std::move(layers);
    machine_.abandoned() ? engine_.abandon_step() : engine_.end_step();
  }
  const auto* read = order<Read>();
  Payload shards = read != nullptr ? read_local_shards(*read) : nullptr;
  context_.monitor->set_state(State::Idle);
  context_.post({{Role::Supervisor}, std::move(done_), std::move(shards)});
}

void Worker::follow_trace(int64_t step) {
  const auto& trace = assignment_.topology.output.trace;
  const bool traced = trace && step >= (*trace)[0] && step <= (*trace)[1];
  if (traced && !capture_) capture_ = device_.capture_range();
  if (!traced && capture_) {
    stream_->finish();
    capture_.reset();
  }
}

void Worker::report(const std::string& doing, const std::exception& error, bool bad_input) const {
  context_.post(
      {{Role::Supervisor}, Failure{bad_input, (bad_input ? "" : doing + ": ") + text_of(error)}});
}

std::string Worker::where() const {
  std::string text = fmt::format("rank {}, stage {}, replica {}", layout().rank_of(index_), stage_,
                                 layout().index(index_, replica_axes));
  if (const auto* train = order<Train>()) text += fmt::format(", step {}", train->step);
  for (const auto& [action, values] : directions_) {
    if (!action) continue;
    text += fmt::format(", microbatch {}, in the {}", action->microbatch,
                        action->kind == ActionKind::Forward ? "forward" : "backward");
  }
  return text;
}

}  // namespace actorpp
