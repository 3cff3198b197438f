#pragma once

#include "ops/ops.hpp"

// A sink is one more key for each head, with a learned score and a zero value. Attention's own
// backward, given the result with the sinks, is right for the other keys.
namespace actorpp::nn {

/// `sinks` is [heads], or undefined. The output may be [rows, heads, width] too.
inline ops::Attended with_sinks(const ops::Attended& plain, const at::Tensor& sinks) {
  if (!sinks.defined()) return plain;
  const at::Tensor scores = sinks.type_as(plain.statistics).unsqueeze(1);
  const at::Tensor kept = plain.statistics.sub(scores).sigmoid_().t().unsqueeze(2);
  const at::Tensor by_head = plain.output.flatten(1).unflatten(1, {sinks.size(0), -1});
  return {by_head.mul(kept).type_as(plain.output).reshape(plain.output.sizes()).contiguous(),
          plain.statistics.logaddexp(scores)};
}

/// In fp32. `attended` is `with_sinks`' result.
inline at::Tensor sinks_gradient(const at::Tensor& gradient, const ops::Attended& attended,
                                 const at::Tensor& sinks) {
  const at::Tensor& statistics = attended.statistics;
  const at::Tensor totals =
      gradient.type_as(statistics).mul(attended.output).unflatten(1, {sinks.size(0), -1}).sum(2);
  return sinks.type_as(statistics)
      .unsqueeze(1)
      .sub(statistics)
      .exp_()
      .mul_(totals.t())
      .sum(1)
      .neg_();
}

}  // namespace actorpp::nn
