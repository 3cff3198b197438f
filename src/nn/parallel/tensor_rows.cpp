#include "nn/parallel/tensor_rows.hpp"

#include <algorithm>

#include "comm/process_group.hpp"
#include "dsl/parallel.hpp"
#include "nn/functions.hpp"

namespace actorpp::nn {
namespace {

using SequenceMode = Topology::SequenceMode;

int64_t count_of(Rows rows) {
  int64_t count = 0;
  for (const Segment& segment : rows) count += segment.count;
  return count;
}

}  // namespace

bool is_sequence_parallel(const Context& context) {
  return context.tensor_group != nullptr && context.mode != Mode::Decode &&
         dsl::tensor_mode(context.sequence_mode) != SequenceMode::None;
}

TensorRows::TensorRows(const Pass& pass, Rows all) : group(pass.context().tensor_group), rows(all) {
  if (!is_sequence_parallel(pass.context())) return;
  shards = split_rows(count_of(rows), group->size()).to_vector();
  ring = dsl::tensor_mode(pass.context().sequence_mode) == SequenceMode::Ring;
}

Range TensorRows::shard(int member) const {
  return is_sharded() ? shards[member] : Range{0, count_of(rows)};
}

Rows TensorRows::rows_in(Pass& pass, Range shard) const {
  return is_sharded() ? pass.keep(narrow(rows, shard)) : rows;
}

TensorRows TensorRows::selection(std::span<const int64_t> indices, Rows chosen) const {
  const auto before = [&](int64_t row) {
    return std::ranges::lower_bound(indices, row) - indices.begin();
  };
  TensorRows selected = *this;
  selected.rows = chosen;
  for (Range& run : selected.shards) {
    run = {before(run.first), before(run.first + run.count) - before(run.first)};
  }
  return selected;
}

Variable reduce_from_tensor_parallel(Pass& pass, const TensorRows& tensor_rows,
                                     const Variable& partial, const Variable& residual) {
  ProcessGroup* group = tensor_rows.group;
  Variable sum{tensor_rows.is_sharded()
                   ? group->reduce_scatter(partial.value, tensor_rows.shards, residual.value).wait()
                   : group->all_reduce(partial.value, residual.value).wait(),
               tensor_rows.own_rows(pass)};
  if (!partial.requires_grad() && !residual.requires_grad()) return sum;
  pass.tape().record(
      sum, [group, shards = partial.requires_grad() ? tensor_rows.shards : std::vector<Range>(),
            slot = partial.slot, skip = residual.slot](Tape& tape, const at::Tensor& gradient) {
        tape.accumulate(skip, gradient);
        tape.accumulate(slot,
                        shards.empty() ? gradient : group->all_gather(gradient, shards).wait());
      });
  return sum;
}

Variable enter_tensor_parallel(Pass& pass, const TensorRows& tensor_rows, const Variable& x) {
  if (!tensor_rows.is_sharded()) return copy_to_tensor_parallel(pass, x);
  ProcessGroup* group = tensor_rows.group;
  Variable all = record_function(pass, x, group->all_gather(x.value, tensor_rows.shards).wait(),
                                 [group, shards = tensor_rows.shards](const at::Tensor& partial) {
                                   return group->reduce_scatter(partial, shards).wait();
                                 });
  all.rows = tensor_rows.rows;
  return all;
}

Variable copy_to_tensor_parallel(Pass& pass, const Variable& x) {
  ProcessGroup* group = pass.context().tensor_group;
  if (group == nullptr || !x.requires_grad()) return x;
  Variable result = x.with(x.value);
  pass.tape().record(result, [group, slot = x.slot](Tape& tape, const at::Tensor& partial) {
    Work sum = group->all_reduce(partial);
    tape.release_work();
    tape.accumulate(slot, sum.wait());
  });
  return result;
}

}  // namespace actorpp::nn
