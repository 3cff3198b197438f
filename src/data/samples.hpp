#pragma once

#include <cstdint>
#include <string>

#include "actorpp/values.hpp"

namespace actorpp {

enum class DataUse { Train, Eval };

/// Places [first, first + count) of the global order.
struct SampleRange {
  int64_t first = 0;
  int64_t count = 0;
};

/// The samples in their one global order, which runs on from epoch to epoch. Evaluation is in the
/// data's own order. Safe to share among threads.
class Samples {
 public:
  virtual ~Samples() = default;

  /// In one epoch. Random data has no epochs, and gives 0.
  virtual int64_t samples() const = 0;
  /// Changes when the samples do, and not when their files move.
  virtual std::string fingerprint() const = 0;

  /// The loss's denominator.
  virtual int64_t scored_tokens(SampleRange range) const = 0;
  /// More than the samples, if those are packs or pairs.
  virtual int64_t sequences(SampleRange range) const { return range.count; }

  /// The first layer's inputs, except `loss_scale`. Empty for an empty range.
  virtual Values microbatch(SampleRange range) const = 0;
};

}  // namespace actorpp
