#pragma once

#include "actorpp/objective.hpp"

namespace actorpp {

/// Throws InputError unless a user's objective is complete, and its metrics have usable names.
void check_objective(const Objective& objective);

struct ObjectiveResult {
  at::Tensor loss;
  at::Tensor metrics;
  at::Tensor gradient;  // of the loss by the log-probabilities, if it was asked for
};

ObjectiveResult run_objective(const Objective& objective, Completions completions,
                              bool differentiates);

}  // namespace actorpp
