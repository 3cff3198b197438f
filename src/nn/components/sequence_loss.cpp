#include "nn/components/sequence_loss.hpp"

#include <ATen/ops/arange.h>

#include <algorithm>

#include "comm/process_group.hpp"
#include "objective/objective.hpp"

namespace actorpp::nn {

at::Tensor sequence_loss(Pass& pass, std::span<const int64_t> lengths, const ScoredRows& scored,
                         const at::Tensor& token_losses) {
  const at::Device device = token_losses.device();
  const std::vector<int64_t> counts = lengths_of(
      scored_rows(pass.integers(value_names::targets), lengths, whole_samples(lengths)).rows);
  const int64_t longest = std::max<int64_t>(1, std::ranges::max(counts));
  std::vector<Segment> padded = scored.rows;
  for (Segment& segment : padded) segment.first += segment.sample * longest;
  const at::Tensor places = index_tensor(positions_of(padded), device);

  at::Tensor log_probs = token_losses.new_zeros({std::ssize(lengths) * longest})
                             .index_copy_(0, places, token_losses.neg());
  // Each context worker then has the whole sequences, and the first reports their sums.
  ProcessGroup* group = pass.context_group();
  if (group != nullptr) log_probs = group->all_reduce(log_probs).wait();
  const at::Tensor mask =
      at::arange(longest, at::kLong).lt(index_tensor(counts, at::kCPU).unsqueeze(1));
  const Objective& objective = *pass.context().objective;
  const ObjectiveResult result =
      run_objective(objective,
                    {log_probs.view({-1, longest}), upload(mask.to(at::kDouble), device),
                     objective.uses_reference ? upload(pass.input(value_names::reference), device)
                                              : at::Tensor()},
                    pass.mode() == Mode::Train);

  const bool reports = group == nullptr || group->rank() == 0;
  pass.put(value_names::loss, {reports ? result.loss : at::scalar_tensor(0, at::kDouble)});
  if (reports && result.metrics.defined()) pass.put(value_names::metrics, {result.metrics});
  return result.gradient.defined() ? result.gradient.flatten().index_select(0, places).neg_()
                                   : at::Tensor();
}

}  // namespace actorpp::nn
