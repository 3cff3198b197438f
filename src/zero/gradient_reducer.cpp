#include "zero/gradient_reducer.hpp"

#include <ATen/ops/stack.h>

#include "ops/ops.hpp"

namespace actorpp {
namespace {

ReduceOp reduce_op(const BucketState& state) {
  return state.spec().keeps_maxima() ? ReduceOp::Max : ReduceOp::Sum;
}

}  // namespace

void GradientReducer::place(const Placement& placement) {
  placement_ = &placement;
  groups_.clear();
}

void GradientReducer::attach(int layer, int bucket, BucketView& view) {
  const BucketState& state = buckets_.at(bucket);
  const ShardLayout& layout = state.layout();
  if (!layout.shards_gradient() || !state.has_gradient()) return;
  view.gradient =
      views_.try_emplace({layer, bucket}, state.spec().elements, at::kFloat, memory_.device)
          .first->second.flat();
  view.gradient_sharded = true;
  view.gradient_blocks = row_blocks(state, rows_, run_until_);
}

void GradientReducer::run(const AllocateGradient& allocate) {
  const auto [bucket, unit] = allocate.unit;
  const ShardLayout& layout = sharding_.of(bucket);
  at::Tensor zeros = memory_.make(MemoryTracker::Kind::Gradients, layout.units[unit].count).zero_();
  if (unit < layout.row_units) {
    rows_ = std::move(zeros);
  } else {
    views_.at({allocate.layer, bucket}).open(std::move(zeros), layout.units[unit].first);
  }
}

void GradientReducer::run(const ReduceGradient& reduce) {
  const auto [bucket, unit] = reduce.unit;
  const BucketState& state = buckets_.at(bucket);
  const ShardLayout& layout = state.layout();
  TensorCall call{
      .input = state.gradient_shard(reduce.layer, unit), .in_place = true, .op = reduce_op(state)};
  if (layout.zero > 0 && is_data_parallel(reduce.group)) {
    call.kind = CollectiveKind::ReduceScatter;
    if (layout.shards_gradient()) {
      call.addend = call.input;
      call.input = unit < layout.row_units ? std::exchange(rows_, {})
                                           : views_.at({reduce.layer, bucket}).close();
    } else {
      call.input = rows_of(state.gradient(reduce.layer), layout.units[unit]);
    }
  }
  ProcessGroup& group = group_for(reduce);
  call.shards = split_rows(call.input.numel(), group.size());
  reductions_[reduce.number] = group.start(std::move(call), nullptr);
}

void GradientReducer::run(const WaitReduce& wait) {
  if (wait.number) {
    reductions_.extract(*wait.number).mapped().wait_all();
    return;
  }
  for (auto& [number, work] : std::exchange(reductions_, {})) work.wait_all();
}

void GradientReducer::run(const SumUses& sum) const {
  const BucketState& state = buckets_.at(sum.bucket);
  const std::vector<int> layers = uses(sum.bucket);
  for (size_t use = 1; use < layers.size(); ++use) {
    for (int unit = 0; unit < state.layout().gradient_units(); ++unit) {
      TensorOps::accumulate(state.gradient_shard(layers[0], unit),
                            state.gradient_shard(layers[use], unit), reduce_op(state));
    }
  }
}

at::Tensor GradientReducer::squares(const std::vector<NormShard>& shards) const {
  std::vector<at::Tensor> sums;
  for (const NormShard& shard : shards) {
    const auto [bucket, unit] = shard.unit;
    const at::Tensor total = buckets_.at(bucket).gradient_shard(uses(bucket).front(), unit);
    const Range own = split_range(total.numel(), shard.contributor, shard.contributors);
    sums.push_back(ops::sum_of_squares(rows_of(total, own)));
  }
  return at::stack(sums);
}

ProcessGroup& GradientReducer::group_for(const ReduceGradient& reduce) {
  if (is_data_parallel(reduce.group)) {
    return *data_parallel_.of(buckets_.at(reduce.unit.bucket).spec()).exact;
  }
  std::unique_ptr<ProcessGroup>& group =
      reduce.group == GroupKind::Replicate
          ? groups_[{reduce.group, -1, -1}]
          : groups_[{reduce.group, reduce.unit.bucket, reduce.layer}];
  if (!group) {
    group = backend_.make_group(
        gradient_group(*placement_, sharding_, reduce.group, reduce.unit.bucket, reduce.layer));
  }
  return *group;
}

std::vector<int> GradientReducer::uses(int bucket) const {
  return placement_->uses(placement_->layout().stage_of(sharding_.worker()), bucket);
}

}  // namespace actorpp
