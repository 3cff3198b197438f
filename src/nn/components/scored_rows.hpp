#pragma once

#include <span>
#include <vector>

#include "base/value_names.hpp"
#include "nn/segments.hpp"
#include "ops/indices.hpp"

namespace actorpp::nn {

/// Those of a worker's rows that have a target.
struct ScoredRows {
  std::vector<int64_t> indices;
  std::vector<int64_t> targets;
  std::vector<Segment> rows;  // as if the samples had only their scored positions

  ScoredRows part(Range run) const {
    const auto of = [&](const std::vector<int64_t>& all) {
      return std::vector(all.begin() + run.first, all.begin() + run.first + run.count);
    };
    return {of(indices), of(targets), narrow(rows, run)};
  }
};

/// `targets` and `lengths` are those of the whole samples.
inline ScoredRows scored_rows(std::span<const int64_t> targets, std::span<const int64_t> lengths,
                              Rows rows) {
  const std::vector<int64_t> starts = starts_of(lengths);
  ScoredRows scored;
  int64_t index = 0;
  for (const Segment& segment : rows) {
    const auto of_sample = targets.subspan(starts[segment.sample]);
    const int64_t skipped =
        std::ranges::count(of_sample.first(segment.first), value_names::unscored);
    scored.rows.push_back({segment.sample, segment.first - skipped});
    for (const int64_t target : of_sample.subspan(segment.first, segment.count)) {
      if (target != value_names::unscored) {
        scored.indices.push_back(index);
        scored.targets.push_back(target);
        ++scored.rows.back().count;
      }
      ++index;
    }
  }
  return scored;
}

/// value_names::predicted_rows. `samples` are their places in the data.
inline at::Tensor describe_rows(const ScoredRows& scored, std::span<const int64_t> samples) {
  std::vector<int64_t> rows;
  for (auto target = scored.targets.begin(); const Segment& segment : scored.rows) {
    for (int64_t place = segment.first; place < segment.first + segment.count; ++place) {
      rows.insert(rows.end(), {samples[segment.sample], place, *target++});
    }
  }
  return index_tensor(rows, at::kCPU).view({-1, 3});
}

}  // namespace actorpp::nn
