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
#include "engine/loading.hpp"
#include "spec/loss_chunks.hpp"
#include "store/checkpoint.hpp"
#include "store/model_export.hpp"
#include "zero/distributed_muon.hpp"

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
               *context_.monitor, tracker, [this](const auto& done) { run_until(done); }}) {}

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
                   engine_.compute(compute, pass_context_, values_);
                   if (compute.ends) end_action(compute.action);
                 },
                 [&](const Send& send) {
                   Values values = std::exchange(values_, {});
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
                          expert_counter_.clear();
                          engine_.place(machine_.placement());
                        },
                        [&](const SetOffload&) {
                          // Uploads from the host buffers that are about to be freed must have
                          // ended.
                          stream_->finish();
                          engine_.apply_offload();
                        },
                        [&](const Export&) { export_weights(); }, [](const auto&) {}},
             machine_.order());
}

void Worker::prepare(const Prepare& order) {
  const bool again = std::exchange(prepared_, true);
  if (!again) backend_->open();
  engine_.place(machine_.placement());
  const ModelSpec& model = machine_.placement()->model();
  const auto weights =
      starting_weights(model, order.reference ? assignment_.reference_sources : assignment_.sources,
                       assignment_.topology.train.seed);
  for (auto& [index, bucket] : engine_.buckets()) {
    // The base under an adapter is the reference's too.
    const BucketSpec& spec = bucket.spec();
    const bool is_base = model.lora && !spec.has_master_weights() &&
                         std::ranges::none_of(spec.parameters, &ParameterSpec::in_adapter_file);
    if (!again || !is_base) bucket.load([&](const auto& slice) { load_slice(*weights, slice); });
  }
  engine_.settle();
  // A trial snapshot leaves its pages in the pool. Faulting them in at the first checkpoint would
  // stall training far longer than the copy does.
  if (assignment_.training && assignment_.topology.checkpoint.every > 0) engine_.snapshot();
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
  running_ = {action};
  values_ = {};
  // Before the stamp, so that the device's wait for the input does not count as work.
  if (action.kind != ActionKind::BackwardWeight) {
    if (const auto input = received_.extract(input_of(action))) {
      values_ = expand(unload(input.mapped().payload, *stream_), machine_.placement()->model());
      running_->input_sent_at = input.mapped().sent_at;
    }
  }
  running_->range = device_.name_range(to_string(action));
  running_->begin = timer_.stamp();
  if (action.kind != ActionKind::Forward || action.piece > 0) return;
  values_ = feed_->microbatch(action.microbatch);
  const Value* tokens = values_.find(names::tokens);
  if (tokens != nullptr) done_.tally.input_tokens += tokens->tensor.numel();
}

void Worker::end_action(const Action& action) {
  const bool is_last_piece = action.piece + 1 == layout().schedule.pieces();
  if (action.kind == ActionKind::Forward && is_last_piece && !values_.empty()) {
    const Values outputs = std::exchange(values_, {});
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
  const auto sent_at = running_->input_sent_at;
  timer_.note(running_->begin, [this, action, sent_at](double begin, double end) {
    WorkerProfile& profile = done_.profile;
    profile.compute_seconds += end - begin;
    if (sent_at) profile.transfer_seconds += std::max(0.0, begin - std::max(idle_since_, *sent_at));
    idle_since_ = end;
    const auto* train = order<Train>();
    if (train != nullptr && train->with_spans) profile.spans.push_back({action, begin, end});
  });
  running_.reset();
}

void Worker::step_optimizer() {
  const Device::ProfilerRange range = device_.name_range("update");
  const StreamTimer::Stamp begin = timer_.stamp();
  const DistributedMuon muon{*machine_.placement(), index_, data_parallel_groups_,
                             tensor_group_.exact.get(), assignment_.topology.optimizer.momentum};
  muon(engine_.buckets(), *order<Update>());
  for (auto& [index, bucket] : engine_.buckets()) bucket.update(*order<Update>());
  timer_.note(begin, [this](double from, double to) { update_seconds_ = to - from; });
  done_.profile.update_seconds = update_seconds_;
}

void Worker::finish() {
  backend_->finish_sends();
  if (order<Train>() != nullptr) expert_counter_.end_step();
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
  values_ = {};
  done_.profile.held = tracker_.peaks();
  std::vector<LayerSeconds> layers = engine_.take_layer_seconds();
  if (order<Train>() != nullptr) {
    done_.profile.layers = std::move(layers);
    engine_.end_step();
  } else {
    done_.profile.peak_memory_bytes = device_.peak_memory_bytes();
  }
  const auto* read = order<Read>();
  Payload shards = read != nullptr ? read_local_shards(*read) : nullptr;
  context_.monitor->set_state(State::Idle);
  context_.post({{Role::Supervisor}, std::move(done_), std::move(shards)});
}

Payload Worker::read_local_shards(const Read& read) {
  Values values;
  for (const TensorSlice& slice : engine_.owned(read.gradient ? gradient_slot : weight_slot)) {
    if (slice.parameter->name != read.name || slice.values.numel() == 0) continue;
    const at::Tensor copy =
        slice.values.to(at::kCPU, at::kFloat, /*non_blocking=*/false, /*copy=*/true);
    values.set(std::to_string(slice.offset), read.gradient ? copy.mul_(read.scale) : copy);
  }
  return to_payload(std::move(values), nullptr);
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

void Worker::save(int64_t step) {
  const std::string doing = fmt::format("rank {}, stage {}, writing the checkpoint of step {}",
                                        layout().rank_of(index_), stage_, step);
  std::vector<TensorSlice> slices = engine_.snapshot();
  // Users' own layers may hold counters and masks of any size.
  const bool built_in = machine_.placement()->model().architecture != nullptr;
  checkpoint_writer_ = std::jthread([=, this, slices = std::move(slices)]() mutable {
    try {
      if (built_in) refuse_diverged(slices);
      std::string receipt = write_checkpoint_part(assignment_.topology.output.dir, step, index_,
                                                  std::exchange(slices, {}));
      context_.post({{Role::Supervisor}, Saved{index_, std::move(receipt)}});
    } catch (const std::exception& error) {
      report(doing, error);
    }
  });
}

void Worker::export_weights() {
  std::vector<TensorSlice> slices = engine_.owned(weight_slot);
  std::erase_if(slices, [](const TensorSlice& slice) { return slice.parameter->frozen; });
  write_export_part(assignment_.topology.output.dir / "model", index_,
                    machine_.placement()->model(), slices, assignment_.export_type);
}

void Worker::report(const std::string& doing, const std::exception& error, bool bad_input) const {
  context_.post(
      {{Role::Supervisor}, Failure{bad_input, (bad_input ? "" : doing + ": ") + text_of(error)}});
}

std::string Worker::where() const {
  std::string text = fmt::format("rank {}, stage {}, replica {}", layout().rank_of(index_), stage_,
                                 layout().index(index_, replica_axes));
  if (const auto* train = order<Train>()) text += fmt::format(", step {}", train->step);
  if (!running_) return text;
  return text + fmt::format(", microbatch {}, in the {}", running_->action.microbatch,
                            running_->action.kind == ActionKind::Forward ? "forward" : "backward");
}

}  // namespace actorpp
