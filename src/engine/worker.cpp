#include "engine/worker.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <fstream>

#include "actorpp/error.hpp"
#include "data/value_names.hpp"
#include "engine/failure.hpp"
#include "engine/fp8_carry.hpp"
#include "engine/payload.hpp"
#include "protocol/overloaded.hpp"
#include "store/checkpoint.hpp"
#include "store/model_folder.hpp"

namespace actorpp {
namespace {

using namespace protocol;
namespace names = value_names;

// getrusage would include the peak of the program that started this one.
int64_t peak_memory_bytes() {
  std::ifstream status("/proc/self/status");
  int64_t kibibytes = 0;
  for (std::string word; status >> word;) {
    if (word == "VmHWM:" && status >> kibibytes) break;
  }
  return kibibytes * 1024;
}

Values take_input(Task& task) {
  return task.input ? values_of(std::exchange(task.input->payload, nullptr)) : Values();
}

}  // namespace

Worker::Worker(const Assignment& assignment, std::shared_ptr<const Placement> placement, int index,
               Outlet outlet)
    : assignment_(&assignment),
      index_(index),
      stage_(placement->layout().stage_of(index)),
      replica_(placement->layout().replica_of(index)),
      outlet_(std::move(outlet)),
      machine_(index, std::move(placement)),
      engine_(assignment, index) {}

bool Worker::work() {
  std::optional<Task> task = failed_ ? std::nullopt : machine_.next();
  if (!task) return false;
  try {
    Values result = std::visit([&](const auto& work) { return perform(work, *task); }, task->work);
    if (task->output) {
      result =
          compress_carry(std::move(result), *task->output, index_, machine_.placement()->model());
      task->output->payload = to_payload(std::move(result));
      outlet_.post(std::move(*task->output));
    }
  } catch (const std::exception& error) {
    failed_ = true;
    const bool loading = std::holds_alternative<Prepare>(order_);
    report(describe(*task), error, loading && dynamic_cast<const InputError*>(&error) != nullptr);
  }
  return true;
}

Values Worker::perform(const Order& order, Task& /*task*/) {
  order_ = order;
  done_ = {.worker = index_};
  idle_since_ = outlet_.now();
  const auto begin_passes = [&](Mode mode, int64_t step) {
    context_ = {mode, assignment_->topology.train.seed, step};
    if (layout().schedule.stage_of_piece.front() == stage_) {
      feed_.emplace(*assignment_, *machine_.placement(), replica_, order);
    }
  };
  std::visit(Overloaded{[&](const Prepare&) {
                          engine_.place(machine_.placement());
                          for (auto& [index, bucket] : engine_.buckets()) bucket.load();
                          engine_.settle();
                        },
                        [&](const Train& train) { begin_passes(Mode::Train, train.step); },
                        [&](const Evaluate&) { begin_passes(Mode::Evaluate, 0); },
                        [&](const Decode&) { begin_passes(Mode::Decode, 0); },
                        [&](const Update& update) {
                          for (auto& [index, bucket] : engine_.buckets()) bucket.update(update);
                          done_.profile.update_seconds = outlet_.now() - idle_since_;
                        },
                        [&](const Save& order) { save(order.step); },
                        [&](const Move&) { engine_.place(machine_.placement()); },
                        [&](const Export&) { export_weights(); }},
             order);
  return {};
}

Values Worker::perform(const Compute& compute, Task& task) {
  const Action& action = compute.action;
  const Engine::LayerDone layer_done = [&](int layer) {
    if (!compute.completes_gradients) return;
    for (Envelope& ready : machine_.gradients_ready(layer)) {
      BucketState& bucket = engine_.buckets().at(std::get<GradientReady>(ready.message).bucket);
      ready.payload = gradient_payload(bucket.view(layer).gradient);
      outlet_.post(std::move(ready));
    }
  };

  const double begin = outlet_.now();
  Values input = expand_carry(take_input(task), machine_.placement()->model());
  Values result;
  if (action.kind == ActionKind::Forward) {
    result = forward(action, task.input ? std::move(input) : feed_->microbatch(action.microbatch));
  } else if (action.kind == ActionKind::BackwardWeight) {
    engine_.backward_weight(action, layer_done);
  } else {
    result = engine_.backward(action, std::move(input), layer_done);
  }
  const double end = outlet_.now();

  WorkerProfile& profile = done_.profile;
  profile.compute_seconds += end - begin;
  if (task.input) {
    profile.transfer_seconds += std::max(0.0, begin - std::max(idle_since_, task.input->sent_at));
  }
  idle_since_ = end;
  const auto* train = std::get_if<Train>(&order_);
  if (train != nullptr && train->with_spans) profile.spans.push_back({action, begin, end});
  return result;
}

Values Worker::forward(const Action& action, Values inputs) {
  Tally& tally = done_.tally;
  if (const Value* tokens = inputs.find(names::tokens); tokens != nullptr && action.piece == 0) {
    tally.input_tokens += tokens->tensor.numel();
  }
  Values outputs = engine_.forward(action, std::move(inputs), context_);
  if (action.piece + 1 < layout().schedule.pieces() || outputs.empty()) return outputs;

  if (const auto* decode = std::get_if<Decode>(&order_)) {
    tally.next_token =
        choose_token(outputs.at(names::logits), assignment_->sampling, decode->generated);
    return {};
  }
  tally.loss += outputs.at(names::loss).item<double>();
  tally.scored += outputs.at(names::scored).item<int64_t>();
  if (context_.mode == Mode::Evaluate) tally.correct += outputs.at(names::correct).item<int64_t>();
  return {};
}

Values Worker::perform(const Give& give, Task& /*task*/) {
  return engine_.buckets().at(give.bucket).give();
}

Values Worker::perform(const Take& take, Task& task) {
  engine_.buckets().at(take.bucket).take(take_input(task));
  return {};
}

Values Worker::perform(const Finish& /*finish*/, Task& /*task*/) {
  if (std::holds_alternative<Move>(order_)) engine_.settle();
  feed_.reset();
  std::vector<LayerSeconds> layers = engine_.take_layer_seconds();
  if (std::holds_alternative<Train>(order_)) {
    done_.profile.layers = std::move(layers);
  } else {
    done_.profile.peak_memory_bytes = peak_memory_bytes();
  }
  outlet_.post({{Role::Supervisor}, std::move(done_)});
  return {};
}

void Worker::save(int64_t step) {
  std::vector<TensorSlice> slices;
  for (const auto& [index, bucket] : engine_.buckets()) {
    if (machine_.placement()->home_of(index) != stage_) continue;
    std::ranges::move(bucket.snapshot(replica_, layout().replicas), std::back_inserter(slices));
  }
  const std::string doing = fmt::format("rank {}, stage {}, writing the checkpoint of step {}",
                                        layout().rank_of(index_), stage_, step);
  checkpoint_writer_ = std::jthread([this, step, doing, slices = std::move(slices)]() mutable {
    try {
      std::string receipt = write_checkpoint_part(assignment_->topology.output.dir, step, index_,
                                                  std::exchange(slices, {}));
      outlet_.post({{Role::Supervisor}, Saved{index_, std::move(receipt)}});
    } catch (const std::exception& error) {
      report(doing, error);
    }
  });
}

void Worker::export_weights() {
  if (replica_ != 0) return;
  const bool only_adapters = machine_.placement()->model().lora.has_value();
  std::vector<TensorSlice> slices;
  for (const auto& [index, bucket] : engine_.buckets()) {
    if (machine_.placement()->home_of(index) != stage_) continue;
    for (TensorSlice& slice : bucket.weights()) {
      if (slice.parameter->adapter == only_adapters) slices.push_back(std::move(slice));
    }
  }
  write_export_part(assignment_->topology.output.dir / "model", stage_, slices);
}

void Worker::report(const std::string& doing, const std::exception& error, bool bad_input) const {
  outlet_.post(
      {{Role::Supervisor}, Failure{bad_input, (bad_input ? "" : doing + ": ") + text_of(error)}});
}

std::string Worker::describe(const Task& task) const {
  std::string text =
      fmt::format("rank {}, stage {}, replica {}", layout().rank_of(index_), stage_, replica_);
  if (const auto* train = std::get_if<Train>(&order_))
    text += fmt::format(", step {}", train->step);
  if (const auto* compute = std::get_if<Compute>(&task.work)) {
    text += fmt::format(", microbatch {}, in the {}", compute->action.microbatch,
                        compute->action.kind == ActionKind::Forward ? "forward" : "backward");
  }
  return text;
}

}  // namespace actorpp
