#include "objective/objective.hpp"

#include <ATen/ops/stack.h>
#include <c10/core/AutogradState.h>
#include <c10/core/InferenceMode.h>
#include <fmt/format.h>

#include <set>

#include "actorpp/error.hpp"

namespace actorpp {

void check_objective(const Objective& objective) {
  if (!objective.sums) throw InputError("Objective::sums is empty; give it a function");
  // The keys of metrics.jsonl's steps and evaluations.
  std::set<std::string> taken = {
      "",           "accuracy",     "balance_loss", "event",      "expert_load",
      "grad_norm",  "input_tokens", "loss",         "loss_scale", "lr",
      "perplexity", "seconds",      "skipped",      "step",       "tokens"};
  for (const std::string& name : objective.metrics) {
    if (taken.insert(name).second) continue;
    throw InputError(
        fmt::format("Objective::metrics: the name {:?} is empty or taken; use another", name));
  }
}

ObjectiveResult run_objective(const Objective& objective, Completions completions,
                              bool differentiates) {
  // Built-in layers run beneath autograd. Its backward stays on this thread, and so in its stream.
  const c10::InferenceMode with_autograd(false);
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
  const at::Tensor log_probs = completions.log_probs =
      completions.log_probs.detach().requires_grad_(differentiates);
  const Objective::Sums sums = objective.sums(completions);
  if (sums.metrics.size() != objective.metrics.size()) {
    throw RunError(fmt::format("Objective::sums gave {} metrics, and Objective::metrics names {}",
                               sums.metrics.size(), objective.metrics.size()));
  }
  const auto scalar = [&](const at::Tensor& sum, const std::string& name) {
    if (!sum.defined() || sum.numel() != 1) {
      throw RunError(fmt::format("Objective::sums gave a {} that is not one number; sum it", name));
    }
    return sum.detach().reshape({}).to(log_probs.options());
  };
  ObjectiveResult result{scalar(sums.loss, "loss")};
  std::vector<at::Tensor> metrics;
  metrics.reserve(sums.metrics.size());
  for (const at::Tensor& sum : sums.metrics)
    metrics.push_back(scalar(sum, objective.metrics[metrics.size()]));
  if (!metrics.empty()) result.metrics = at::stack(metrics);
  if (!differentiates) return result;
  if (sums.loss.requires_grad())
    sums.loss.backward({}, std::nullopt, false, at::TensorList(log_probs));
  result.gradient = log_probs.grad();
  if (!result.gradient.defined()) {
    throw RunError(
        "Objective::sums gave a loss that does not depend on log_probs; look for a detach");
  }
  return result;
}

}  // namespace actorpp
