#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "actorpp/values.hpp"
#include "base/range.hpp"
#include "comm/process_group.hpp"

namespace actorpp {

/// The logits of a microbatch's scored tokens, of which there is at least one.
struct ScoredLogits {
  at::Tensor logits;  // [tokens, vocabulary.count]
  std::span<const int64_t> targets;
  Range vocabulary;                      // the ids of the columns
  ProcessGroup* tensor_group = nullptr;  // its other workers have the other columns
};

/// What training minimizes. Every worker of a tensor-parallel group gets the same results.
class Objective {
 public:
  virtual ~Objective() = default;

  /// Returns value_names::loss, summed over the tokens. Overwrites the logits with `scale` times
  /// its gradient, so that there is only ever one tensor of that size.
  virtual Values train(const ScoredLogits& scored, double scale) const = 0;
  /// Returns the loss and the metrics, by their value names. May overwrite the logits.
  virtual Values evaluate(const ScoredLogits& scored) const = 0;

  /// value_names::predictions. It leaves the logits as they are.
  virtual at::Tensor predict(const ScoredLogits& scored) const = 0;
};

std::unique_ptr<Objective> make_cross_entropy();

}  // namespace actorpp
