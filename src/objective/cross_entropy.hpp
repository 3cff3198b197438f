#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <span>

#include "base/range.hpp"
#include "comm/process_group.hpp"

// Every worker of a tensor-parallel group gets the same results, in float64 on its device.
namespace actorpp {

/// The logits of a microbatch's scored tokens, of which there is at least one.
struct ScoredLogits {
  at::Tensor logits;  // [tokens, vocabulary.count]
  std::span<const int64_t> targets;
  Range vocabulary;                      // the ids of the columns
  ProcessGroup* tensor_group = nullptr;  // its other workers have the other columns
};

/// The loss, summed over the tokens. With a `scale` it overwrites the logits with that times its
/// gradient, so that there is only ever one tensor of that size. It may overwrite them without.
at::Tensor cross_entropy(const ScoredLogits& scored, std::optional<double> scale);

/// Each token's loss, and its likeliest id, of equals the lowest. They leave the logits as they
/// are.
at::Tensor token_losses(const ScoredLogits& scored);
at::Tensor likeliest_ids(const ScoredLogits& scored);

}  // namespace actorpp
