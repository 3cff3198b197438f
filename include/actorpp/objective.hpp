#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <string>
#include <vector>

namespace actorpp {

/// What a built-in model makes of one microbatch's sequences, whole under any layout, in float64 on
/// its device. Under train.objective = "dpo" each chosen sequence is followed by its rejected one.
struct Completions {
  at::Tensor log_probs;  // [sequences, tokens]: of each one's scored tokens, and then zeros
  at::Tensor mask;       // likewise: 1 for a scored token
  at::Tensor reference;  // [sequences]: model.source's sums of log_probs, with `uses_reference`
};

/// What training minimizes in place of the cross-entropy. Autograd differentiates it.
struct Objective {
  /// Scalars, each summed over the microbatch.
  struct Sums {
    at::Tensor loss;
    std::vector<at::Tensor> metrics;  // by `Objective::metrics`
  };
  /// What a step's sums are divided by. A record is a sequence, or under "dpo" a pair.
  enum class Mean { OverRecords, OverTokens };

  std::function<Sums(const Completions&)> sums;  // called on several threads at once
  std::vector<std::string> metrics;              // their names in events and metrics.jsonl
  bool uses_reference = false;
  Mean mean = Mean::OverRecords;
};

/// What train.objective = "dpo" minimizes: TRL's sigmoid loss, with its metrics.
Objective dpo_objective(double beta);

}  // namespace actorpp
