#include "tests/protocol/toy_job.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <limits>

#include "base/overloaded.hpp"
#include "protocol/messages.hpp"
#include "protocol/wire.hpp"

namespace actorpp::testing {
namespace {

using namespace protocol;

// By adding, so that an element that is saved twice spoils the whole.
void merge_once(ToyWeights& whole, const ToyWeights& part) {
  for (const auto& [index, shards] : part) {
    const auto [bucket, is_new] = whole.emplace(index, shards);
    for (size_t at = 0; !is_new && at < shards.weights.size(); ++at) {
      bucket->second.weights[at] += shards.weights[at];
      bucket->second.momentum[at] += shards.momentum[at];
    }
  }
}

const ToyDisk::Checkpoint* newest_on(const ToyDisk& disk) {
  const ToyDisk::Checkpoint* saved =
      disk.checkpoints.empty() ? nullptr : &disk.checkpoints.rbegin()->second;
  const int64_t step = saved != nullptr ? saved->progress.step : 0;
  return disk.snapshot && disk.snapshot->progress.step > step ? &*disk.snapshot : saved;
}

}  // namespace

ToyJob::ToyJob(const ModelSpec& model, const ToyHistory& unsplit, ToySetup setup, ToyDisk& disk)
    : model_(model),
      unsplit_(unsplit),
      setup_(std::move(setup)),
      disk_(disk),
      dice_(setup_.disturbance.seed),
      cluster_(setup_.topology, std::make_shared<Placement>(model, setup_.layout), resumed_job(),
               *this, setup_.disturbance, setup_.request, setup_.backend) {
  disk.parts.clear();
  const ToyDisk::Checkpoint* newest = newest_on(disk);
  const int64_t step = newest != nullptr ? newest->progress.step : 0;
  require(newest == nullptr || newest->weights == unsplit.weights.at(step),
          "a job resumes from its step's weights");
  for (int worker = 0; worker < setup_.layout.workers(); ++worker) {
    stages_.emplace_back(worker, cluster_, unsplit, step, setup_.topology.train.batch_size);
  }
}

Job ToyJob::resumed_job() {
  Job job = setup_.job;
  if (const ToyDisk::Checkpoint* newest = newest_on(disk_)) {
    job.start = newest->progress;
    const int64_t saved = disk_.checkpoints.empty() ? 0 : disk_.checkpoints.rbegin()->first;
    if (saved < job.start.step) job.checkpoint_before_snapshot = saved;
  }
  if (!setup_.random_moves) return job;
  job.rebalance = [this](Layout layout, const StepEvent&, int64_t) {
    layout.blocks = random_split(dice_, model_.blocks(), layout.schedule.pieces());
    return std::optional(std::move(layout));
  };
  return job;
}

void ToyJob::run() {
  while (advance()) {
  }
}

void ToyJob::interrupt() { cluster_.send({Role::Client, 0}, {{Role::Supervisor}, Interrupt{}}); }

double ToyJob::run(VirtualCluster& cluster, int worker, Task& task) {
  ToyStage& stage = stages_[worker];
  stage.run(task);
  const Order& order = cluster.stage(worker).order();
  if (std::holds_alternative<Begin>(task.instruction)) {
    if (const auto* ordered = std::get_if<Save>(&order)) save(worker, ordered->step);
    if (std::holds_alternative<Export>(order)) merge_once(exporting_, stage.part_to_save());
  }
  const auto* update = std::get_if<Update>(&order);
  if (update != nullptr && std::holds_alternative<OptimizerStep>(task.instruction)) {
    note_update(worker, *update);
  }
  if (std::holds_alternative<Validate>(task.instruction)) {
    const auto& verdict = std::get<Verdict>(task.input->message);
    if (verdict.holds) note_update(worker, verdict.update);
    if (worker == 0) ++(verdict.holds ? steps_ahead : abandoned_steps);
    require(!verdict.holds ||
                verdict.update.gradient_scale == std::get<Train>(order).assumed->gradient_scale,
            "a step that ran ahead stands only if it assumed the right update");
  }
  return dice_.roll(0, 4) / 2.0;
}

void ToyJob::note_update(int worker, const Update& update) {
  const ToyStage& stage = stages_[worker];
  for (const auto& [bucket, hash] : stage.last_sum_orders()) {
    const std::array<int64_t, 3> key{update.update, bucket, stage.sharding().of(bucket).index};
    require(sum_orders.try_emplace(key, hash).first->second == hash,
            "all workers that have a shard have the same bits");
  }
  const double limit = setup_.topology.optimizer.clip_norm;
  require(
      (update.gradient_scale < 1) == (limit > 0 && unsplit_.grad_norm.at(update.update) >= limit),
      "an update is clipped by its own step's norm");
  if (!update.snapshot) return;
  require(!disk_.snapshot || newest_on(disk_) != &*disk_.snapshot ||
              update.snapshot->kept_step == disk_.snapshot->progress.step,
          "the newest whole snapshot is kept");
  later({Role::Stage, worker},
        [this, worker, snapshot = *update.snapshot, part = stage.part_to_save()] {
          merge_once(snapshotting_, part);
          if (++snapshot_parts_ % setup_.layout.workers() == 0) {
            disk_.snapshot = {snapshot.progress, std::exchange(snapshotting_, {})};
          }
          cluster_.send({Role::Stage, worker}, {{Role::Supervisor}, Snapshotted{}});
        });
}

void ToyJob::later(Address doer, std::function<void()> deed) {
  // A disk may be faster than a message, or slower than several steps.
  const double seconds = dice_.one_in(4) ? dice_.roll(0, 200) : dice_.roll(0, 2);
  cluster_.after(seconds, [this, doer, deed = std::move(deed)] {
    if (!dead(doer)) deed();
  });
}

void ToyJob::save(int worker, int64_t step) {
  require(++unwritten_parts_ <= setup_.layout.workers(), "one checkpoint is written at a time");
  later({Role::Stage, worker}, [this, worker, step, copy = stages_[worker].part_to_save()] {
    const std::string receipt = fmt::format("step-{}/part-{}", step, worker);
    disk_.parts[receipt] = copy;
    --unwritten_parts_;
    cluster_.send({Role::Stage, worker}, {{Role::Supervisor}, Saved{worker, receipt}});
  });
}

void ToyJob::retire(int keep) {
  while (std::ssize(disk_.checkpoints) > keep) disk_.checkpoints.erase(disk_.checkpoints.begin());
}

void ToyJob::publish(const Publish& publish) {
  // Whatever is durable by now is published, as a rename would do it.
  ToyDisk::Checkpoint checkpoint{publish.progress};
  for (const std::string& receipt : publish.receipts) {
    if (auto part = disk_.parts.extract(receipt)) merge_once(checkpoint.weights, part.mapped());
  }
  const Address supervisor{Role::Supervisor};
  later(supervisor, [this, supervisor, checkpoint, keep = publish.keep] {
    require(disk_.checkpoints.emplace(checkpoint.progress.step, checkpoint).second,
            "a step is published once");
    later(supervisor, [this, supervisor, keep] {
      retire(keep);
      cluster_.send(supervisor, {supervisor, Published{}});
    });
  });
}

void ToyJob::carry_out(VirtualCluster& /*cluster*/, const Command& command) {
  if (dead({Role::Supervisor})) return;
  std::visit(
      Overloaded{[&](const Envelope& sent) { replies.push_back(std::get<Reply>(sent.message)); },
                 [&](const Event& event) { check(events.emplace_back(event)); },
                 [&](const Publish& ordered) { publish(ordered); },
                 [&](const Retire&) { retire(setup_.topology.checkpoint.keep); },
                 [](const KeepBest&) {}, [](const IndexExport&) {},
                 [&](const BeginExport&) { exporting_.clear(); },
                 [&](const FinishExport&) { disk_.exported = exporting_; },
                 [](const Abort&) { require(false, "no job stalls"); }},
      command);
}

void ToyJob::check(const Event& event) const {
  if (const auto* step = std::get_if<StepEvent>(&event)) {
    require(step->loss == unsplit_.loss.at(step->step), "the loss is the unsplit model's");
    require(step->grad_norm == unsplit_.grad_norm.at(step->step),
            "each element is in the norm once");
  }
  if (const auto* eval = std::get_if<EvalEvent>(&event)) {
    const int64_t samples = setup_.job.eval_samples;
    const Numbers output =
        run_unsplit(model_, unsplit_.weights.at(eval->step), samples_from(0, samples));
    require(
        eval->tokens == samples && eval->loss == toy_loss(output) / static_cast<double>(samples),
        "an evaluation scores each sample once");
  }
  if (const auto* saved = std::get_if<CheckpointEvent>(&event)) {
    require(disk_.checkpoints.contains(saved->step), "a checkpoint is announced once it is there");
  }
}

bool ToyJob::dead(Address address) const { return rank_of(address, setup_.layout) == dead_rank_; }

double ToyJob::travel_seconds(Address from, const Envelope& envelope) const {
  if (setup_.counts_traffic) {
    std::string bytes;
    write_envelope(bytes, envelope);
    for (const Address end : {from, envelope.to}) {
      ToyTraffic& counted = traffic[rank_of(end, setup_.layout)];
      counted = {counted.messages + 1, counted.bytes + std::ssize(bytes)};
    }
  }
  return dead(from) || dead(envelope.to) ? std::numeric_limits<double>::infinity() : 0;
}

double ToyJob::reduction_seconds(const Envelope& /*envelope*/) const { return 0.125; }

}  // namespace actorpp::testing
