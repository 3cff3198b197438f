// The half of a worker that loads, updates and saves its weights and optimizer state.
#include <fmt/format.h>

#include <algorithm>

#include "engine/loading.hpp"
#include "engine/worker.hpp"
#include "store/checkpoint.hpp"
#include "store/model_export.hpp"
#include "zero/distributed_muon.hpp"

namespace actorpp {

using namespace protocol;

void Worker::prepare(const Prepare& order) {
  const bool again = std::exchange(prepared_, true);
  if (!again) backend_->open();
  engine_.place(machine_.placement());
  const ModelSpec& model = machine_.placement()->model();
  TensorSources sources = order.reference ? assignment_.reference_sources : assignment_.sources;
  if (const auto resumed = snapshots_ && !order.reference ? snapshots_->resumed() : nullptr) {
    sources.insert(sources.begin(), resumed);
  }
  const auto weights = starting_weights(model, std::move(sources), assignment_.topology.train.seed);
  for (auto& [index, bucket] : engine_.buckets()) {
    // The base under an adapter is the reference's too.
    const BucketSpec& spec = bucket.spec();
    const bool is_base = model.lora && !spec.has_master_weights() &&
                         std::ranges::none_of(spec.parameters, &ParameterSpec::in_adapter_file);
    if (!again || !is_base) bucket.load([&](const auto& slice) { load_slice(*weights, slice); });
  }
  engine_.settle();
  // A trial copy leaves its pages in the pool. Faulting them in at the first checkpoint would
  // stall training far longer than the copy does.
  if (assignment_.training && assignment_.topology.checkpoint.every > 0)
    engine_.state(/*copied=*/true);
}

void Worker::step_optimizer() {
  const auto* train = order<Train>();
  if (train == nullptr) {
    if (std::exchange(previewed_, false)) {
      for (auto& [index, bucket] : engine_.buckets()) bucket.roll_back();
    }
    return update(*order<Update>(), /*commits=*/false);
  }
  const Device::ProfilerRange range = device_.name_range("update");
  const StreamTimer::Stamp begin = timer_.stamp();
  for (auto& [index, bucket] : engine_.buckets()) bucket.back_up();
  orthogonalize(*train->assumed);
  for (auto& [index, bucket] : engine_.buckets()) {
    bucket.preview(*train->assumed, assignment_.topology.optimizer.clip_norm);
  }
  previewed_ = true;
  timer_.note(begin, [this](double from, double to) { update_seconds_ = to - from; });
}

void Worker::validate(const Verdict& verdict) {
  if (verdict.holds) update(verdict.update, /*commits=*/std::exchange(previewed_, false));
}

void Worker::update(const Update& update, bool commits) {
  const Device::ProfilerRange range = device_.name_range("update");
  const StreamTimer::Stamp begin = timer_.stamp();
  if (!commits) orthogonalize(update);
  for (auto& [index, bucket] : engine_.buckets()) {
    commits ? bucket.commit(update) : bucket.update(update);
  }
  timer_.note(begin, [this, commits](double from, double to) {
    update_seconds_ = (commits ? update_seconds_ : 0) + to - from;
  });
  if (!update.snapshot) return;
  snapshots_.value().start(*update.snapshot, engine_.state(/*copied=*/false),
                           stream_->record_event());
}

void Worker::orthogonalize(const Update& update) {
  const DistributedMuon muon{*machine_.placement(), index_, data_parallel_groups_,
                             tensor_group_.exact.get(), assignment_.topology.optimizer.momentum};
  muon(engine_.buckets(), update);
}

void Worker::finish_snapshot() {
  if (snapshots_) snapshots_->finish();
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

void Worker::save(int64_t step) {
  const std::string doing = fmt::format("rank {}, stage {}, writing the checkpoint of step {}",
                                        layout().rank_of(index_), stage_, step);
  std::vector<TensorSlice> slices = engine_.state(/*copied=*/true);
  // Other layers may hold counters and masks of any size.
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

void Worker::export_weights(const Export& order) {
  const std::filesystem::path folder = assignment_.topology.output.dir / "model";
  const ModelSpec& model = machine_.placement()->model();
  if (order.joins) {
    return join_export_part(folder, index_, layout().workers(), model, assignment_.export_type);
  }
  std::vector<TensorSlice> slices = engine_.owned(weight_slot);
  std::erase_if(slices, [](const TensorSlice& slice) { return slice.parameter->frozen; });
  done_.receipt = write_export_part(folder, index_, model, slices, assignment_.export_type);
}

}  // namespace actorpp
