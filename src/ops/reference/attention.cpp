#include <ATen/ops/arange.h>

#include <limits>

#include "ops/reference/reference.hpp"
#include "ops/sequences.hpp"

namespace actorpp::ops::reference {
namespace {

/// One sequence's slices of packed tensors, with the heads first.
class SequenceView {
 public:
  SequenceView(const AttentionOperands& operands, const AttentionShape& shape,
               const Sequence& sequence)
      : operands_(operands), shape_(shape), sequence_(sequence), heads_(operands.query.size(1)) {}

  at::Tensor queries(const at::Tensor& packed) const {
    return packed.narrow(0, sequence_.first_query, sequence_.queries).transpose(0, 1);
  }
  at::Tensor keys(const at::Tensor& packed) const {
    return packed.narrow(0, sequence_.first_key, sequence_.keys).transpose(0, 1);
  }
  at::Tensor keys_for_each_head(const at::Tensor& packed) const {
    return keys(packed).repeat_interleave(heads_ / packed.size(1), 0);
  }
  at::Tensor statistics(const at::Tensor& packed) const {
    return packed.narrow(1, sequence_.first_query, sequence_.queries).unsqueeze(2);
  }

  /// [queries, keys]: the key's position less the query's.
  at::Tensor distances() const {
    const auto options = operands_.query.options().dtype(at::kLong);
    return at::arange(sequence_.keys, options)
        .sub(at::arange(sequence_.keys - sequence_.queries, sequence_.keys, options).unsqueeze(1));
  }
  at::Tensor bias_columns() const { return distances().add(operands_.bias.size(1) / 2).flatten(); }

  /// [heads, queries, keys]. Products take the operands' type, and what lies between is wider.
  at::Tensor scores() const {
    at::Tensor scores = queries(operands_.query)
                            .bmm(keys_for_each_head(operands_.key).mT())
                            .to(wide_type(operands_.query))
                            .mul_(shape_.scale);
    if (operands_.bias.defined()) {
      scores.add_(operands_.bias.index_select(1, bias_columns()).view_as(scores));
    }
    if (shape_.causal) {
      scores.masked_fill_(distances().gt(0), -std::numeric_limits<double>::infinity());
    }
    if (shape_.window > 0) {
      scores.masked_fill_(distances().le(-shape_.window), -std::numeric_limits<double>::infinity());
    }
    return scores;
  }

  at::Tensor after_dropout(const at::Tensor& x) const {
    if (shape_.dropout.probability == 0) return x;
    const auto options = x.options().dtype(at::kLong);
    const at::Tensor rows = at::arange(heads_, options)
                                .mul_(sequence_.whole_queries)
                                .unsqueeze(1)
                                .add(at::arange(sequence_.queries, options));
    return x.mul(dropout_factors(rows.flatten(), sequence_.keys, sequence_.dropout_key,
                                 shape_.dropout.probability, x.scalar_type())
                     .view_as(x));
  }

 private:
  const AttentionOperands& operands_;
  const AttentionShape& shape_;
  Sequence sequence_;
  int64_t heads_;
};

}  // namespace

Attended attention(const AttentionOperands& operands, const AttentionShape& shape) {
  const at::Tensor& query = operands.query;
  const at::Tensor output = query.new_zeros(query.sizes());
  const at::Tensor statistics =
      query.new_zeros({query.size(1), query.size(0)}, query.options().dtype(wide_type(query)));
  for (const Sequence& sequence : sequences_of(shape)) {
    if (sequence.queries == 0 || sequence.keys == 0) continue;
    const SequenceView view(operands, shape, sequence);
    const at::Tensor scores = view.scores();
    view.statistics(statistics).copy_(scores.logsumexp(2, /*keepdim=*/true));
    view.queries(output).copy_(view.after_dropout(scores.softmax(2))
                                   .type_as(query)
                                   .bmm(view.keys_for_each_head(operands.value)));
  }
  return {output.flatten(1), statistics};
}

void attention_backward(const at::Tensor& gradient, const AttentionOperands& operands,
                        const Attended& attended, const AttentionShape& shape,
                        const AttentionOperands& gradients) {
  for (const at::Tensor& each : {gradients.query, gradients.key, gradients.value, gradients.bias}) {
    if (each.defined()) each.zero_();
  }
  const at::Tensor of_bias =
      gradients.bias.defined() ? gradients.bias.to(wide_type(gradient)) : at::Tensor();
  const at::Tensor by_head = gradient.reshape(operands.query.sizes());
  const at::Tensor totals = by_head.to(wide_type(gradient))
                                .mul(attended.output.reshape_as(by_head))
                                .sum(2, /*keepdim=*/true);
  const auto sum_groups = [&](const at::Tensor& x) {
    return x.unflatten(0, {operands.key.size(1), -1}).sum(1);
  };
  for (const Sequence& sequence : sequences_of(shape)) {
    if (sequence.queries == 0 || sequence.keys == 0) continue;
    const SequenceView view(operands, shape, sequence);
    const at::Tensor probabilities =
        view.scores().sub_(view.statistics(attended.statistics)).exp_();
    const at::Tensor of_output = view.queries(by_head);
    const at::Tensor of_probabilities = view.after_dropout(
        of_output.bmm(view.keys_for_each_head(operands.value).mT()).type_as(probabilities));
    const at::Tensor of_scores =
        probabilities.mul(of_probabilities.sub(view.queries(totals))).type_as(gradient);

    view.queries(gradients.query)
        .copy_(of_scores.bmm(view.keys_for_each_head(operands.key)).mul_(shape.scale));
    view.keys(gradients.key)
        .copy_(sum_groups(of_scores.mT().bmm(view.queries(operands.query))).mul_(shape.scale));
    view.keys(gradients.value)
        .copy_(sum_groups(view.after_dropout(probabilities).type_as(gradient).mT().bmm(of_output)));
    if (gradients.bias.defined()) {
      of_bias.index_add_(1, view.bias_columns(), of_scores.flatten(1).type_as(of_bias));
    }
  }
  if (gradients.bias.defined()) gradients.bias.copy_(of_bias);
}

}  // namespace actorpp::ops::reference
