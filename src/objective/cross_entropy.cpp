#include <ATen/ops/stack.h>

#include <optional>
#include <utility>

#include "objective/cross_entropy.hpp"
#include "ops/indices.hpp"
#include "ops/ops.hpp"
#include "ops/softmax.hpp"

namespace actorpp {
namespace {

/// From two vectors [tokens] on each worker, two matrices [workers, tokens].
std::pair<at::Tensor, at::Tensor> gather_pairs(ProcessGroup& group, const at::Tensor& first,
                                               const at::Tensor& second) {
  const at::Tensor all = group
                             .all_gather(at::stack({first, second}).unsqueeze(0),
                                         split_rows(group.size(), group.size()))
                             .wait();
  return {all.select(1, 0), all.select(1, 1)};
}

/// As in Megatron, the workers exchange two numbers for each token and never their logits.
/// The result is each token's loss.
at::Tensor vocab_parallel_cross_entropy(const ScoredLogits& scored, std::optional<double> scale) {
  const at::Tensor& logits = scored.logits;
  const IdsWithin own(scored.targets, scored.vocabulary);
  const at::Tensor rows = index_tensor(own.places, logits.device());
  const at::Tensor elements = index_tensor(own.ids, logits.device()).add(rows, logits.size(1));

  const at::Tensor own_log_sums = ops::log_sum_exp(logits);
  const at::Tensor own_targets = own_log_sums.new_zeros(own_log_sums.sizes());
  own_targets.index_copy_(0, rows, logits.take(elements).to(at::kDouble));
  const auto [all_log_sums, all_targets] =
      gather_pairs(*scored.tensor_group, own_log_sums, own_targets);
  const at::Tensor log_sums = all_log_sums.logsumexp(0);
  const at::Tensor of_targets = all_targets.sum(0);
  if (scale) {
    ops::exponentiate(logits, log_sums, *scale);
    const at::Tensor at_targets = of_targets.sub(log_sums).take(rows).expm1().mul(*scale);
    logits.view(-1).index_copy_(0, elements, at_targets.to(logits.scalar_type()));
  }
  return log_sums.sub(of_targets);
}

}  // namespace

at::Tensor likeliest_ids(const ScoredLogits& scored) {
  if (scored.tensor_group == nullptr) return scored.logits.argmax(1);
  const auto [largest, columns] = scored.logits.max(1);
  const auto [all_largest, all_ids] =
      gather_pairs(*scored.tensor_group, largest.to(at::kDouble),
                   columns.add(scored.vocabulary.first).to(at::kDouble));
  return all_ids.gather(0, all_largest.argmax(0, /*keepdim=*/true)).flatten().to(at::kLong);
}

at::Tensor token_losses(const ScoredLogits& scored) {
  if (scored.tensor_group != nullptr) return vocab_parallel_cross_entropy(scored, std::nullopt);
  const at::Tensor targets = index_tensor(scored.targets, scored.logits.device());
  return ops::log_sum_exp(scored.logits)
      .sub(scored.logits.gather(1, targets.unsqueeze(1)).flatten().to(at::kDouble));
}

at::Tensor cross_entropy(const ScoredLogits& scored, std::optional<double> scale) {
  if (scored.tensor_group != nullptr) return vocab_parallel_cross_entropy(scored, scale).sum();
  const at::Tensor targets = index_tensor(scored.targets, scored.logits.device());
  return ops::cross_entropy(scored.logits, targets, scale.value_or(1));
}

}  // namespace actorpp
