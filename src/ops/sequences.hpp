#pragma once

#include <cstdint>
#include <vector>

#include "ops/ops.hpp"

namespace actorpp::ops {

/// Where one sequence lies among attention's packed rows.
struct Sequence {
  int64_t first_query = 0;
  int64_t queries = 0;
  int64_t first_key = 0;
  int64_t keys = 0;
  uint64_t dropout_key = 0;
  int64_t whole_queries = 0;
};

inline std::vector<Sequence> sequences_of(const AttentionShape& shape) {
  std::vector<Sequence> sequences(shape.query_lengths.size());
  const std::vector<int64_t>& whole =
      shape.whole_query_lengths.empty() ? shape.query_lengths : shape.whole_query_lengths;
  Sequence last;
  for (size_t index = 0; index < sequences.size(); ++index) {
    last = {.first_query = last.first_query + last.queries,
            .queries = shape.query_lengths[index],
            .first_key = last.first_key + last.keys,
            .keys = shape.key_lengths[index],
            .dropout_key = shape.dropout.probability > 0 ? shape.dropout.keys[index] : 0,
            .whole_queries = whole[index]};
    sequences[index] = last;
  }
  return sequences;
}

}  // namespace actorpp::ops
