#include <ATen/ops/log_sigmoid.h>

#include "actorpp/objective.hpp"

namespace actorpp {

Objective dpo_objective(double beta) {
  const auto sums = [beta](const Completions& completions) -> Objective::Sums {
    // Both are [pairs, 2], with the chosen sequence first.
    const at::Tensor log_probs = completions.log_probs.sum(1).view({-1, 2});
    const at::Tensor rewards = log_probs.sub(completions.reference.view({-1, 2})).mul(beta);
    const at::Tensor margins = rewards.select(1, 0).sub(rewards.select(1, 1));
    const at::Tensor of_rewards = rewards.detach().sum(0);
    const at::Tensor of_log_probs = log_probs.detach().sum(0);
    return {at::log_sigmoid(margins).sum().neg(),
            {of_rewards[0], of_rewards[1], margins.detach().sum(), margins.gt(0).sum(),
             of_log_probs[0], of_log_probs[1]}};
  };
  return {sums,
          {"rewards/chosen", "rewards/rejected", "rewards/margins", "rewards/accuracies",
           "logps/chosen", "logps/rejected"},
          /*uses_reference=*/true};
}

}  // namespace actorpp
