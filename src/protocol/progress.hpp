#pragma once

#include <cstdint>
#include <optional>

#include "protocol/best_evaluation.hpp"
#include "protocol/loss_scale.hpp"

namespace actorpp::protocol {

/// How far a run has come.
struct Progress {
  int64_t step = 0;
  int64_t updates = 0;                  // steps that were not skipped
  int64_t cursor = 0;                   // samples taken
  std::optional<LossScale> loss_scale;  // only in fp16, where the supervisor starts one
  BestEvaluation best;
};

}  // namespace actorpp::protocol
