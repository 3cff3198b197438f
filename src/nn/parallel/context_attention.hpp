#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>

#include "comm/process_group.hpp"
#include "ops/ops.hpp"

// Causal attention over samples whose rows a group shards. `own` has this member's `context_rows`
// and no bias, and `whole` describes the unsplit samples. `sinks` is as in components/sinks.hpp.
// Every member makes each call, rows or no rows.
namespace actorpp::nn {

struct ContextAttended {
  at::Tensor output;  // [own rows, heads * width]
  /// Overwrites `gradients`, which are shaped like `own`. Returns this member's part of the sinks'.
  std::function<at::Tensor(const at::Tensor& gradient, const ops::AttentionOperands& gradients)>
      backward;
};

/// Trades its rows of all heads for all rows of some heads, attends, and trades back.
ContextAttended attend_all_to_all(ProcessGroup& group, const ops::AttentionOperands& own,
                                  const ops::AttentionShape& whole, const at::Tensor& sinks);

/// Keeps its queries, while each member's keys and values go round the group.
ContextAttended attend_in_ring(ProcessGroup& group, const ops::AttentionOperands& own,
                               const ops::AttentionShape& whole, const at::Tensor& sinks);

/// `whole`, with the dropout of its heads from `first` on.
inline ops::AttentionShape from_head(ops::AttentionShape whole, int64_t first) {
  for (size_t sample = 0; sample < whole.dropout.keys.size(); ++sample) {
    uint64_t& key = whole.dropout.keys[sample];
    key = ops::key_from(key, first * whole.query_lengths[sample], 0);
  }
  return whole;
}

}  // namespace actorpp::nn
