#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "nn/pass.hpp"

namespace actorpp::nn {

/// Whether each tensor worker holds only some rows of the residual stream. Otherwise all hold all
/// of them, with the same bits, and compute the same gradients for the weights that act on them.
bool is_sequence_parallel(const Context& context);

/// Which rows each tensor worker holds outside the column-parallel and row-parallel linears.
struct TensorRows {
  TensorRows(const Pass& pass, Rows all);

  bool is_sharded() const { return !shards.empty(); }
  Range shard(int member) const;
  Range own_shard() const { return shard(group != nullptr ? group->rank() : 0); }
  /// What one of those shards stands for.
  Rows rows_in(Pass& pass, Range shard) const;
  Rows own_rows(Pass& pass) const { return rows_in(pass, own_shard()); }

  /// Of the rows at the rising `indices`, which stay where they are and stand for `chosen`.
  TensorRows selection(std::span<const int64_t> indices, Rows chosen) const;

  ProcessGroup* group;  // null for a worker that is alone
  Rows rows;
  std::vector<Range> shards;  // by member; empty without sequence parallelism
  bool ring = false;          // linears pass the shards round, in place of collectives
};

/// From each member's partial sum for all rows to this member's rows of their sum, plus `residual`.
Variable reduce_from_tensor_parallel(Pass& pass, const TensorRows& tensor_rows,
                                     const Variable& partial, const Variable& residual = {});

/// All rows of `x`, for a region whose several linears read them, and whose gradients for them are
/// partial sums. The region ends in `reduce_from_tensor_parallel` or a row-parallel linear.
Variable enter_tensor_parallel(Pass& pass, const TensorRows& tensor_rows, const Variable& x);

/// For a value that all members hold whole, and for whose gradient each will have a partial sum.
/// Work that the tape holds runs while those are summed.
Variable copy_to_tensor_parallel(Pass& pass, const Variable& x);

}  // namespace actorpp::nn
