#include <ATen/ops/cat.h>

#include <numeric>
#include <utility>
#include <vector>

#include "nn/components/sinks.hpp"
#include "nn/parallel/context_attention.hpp"
#include "nn/parallel/context_shards.hpp"

namespace actorpp::nn {
namespace {

at::Tensor heads_of(const at::Tensor& x, Range heads) {
  return x.narrow(1, heads.first, heads.count);
}

// A run's queries, keys and values travel as one tensor, [rows, heads, width].
at::Tensor pack(const ops::AttentionOperands& x, const HeadRun& run) {
  return at::cat(
      {heads_of(x.query, run.queries), heads_of(x.key, run.keys), heads_of(x.value, run.keys)}, 1);
}
ops::AttentionOperands unpack(const at::Tensor& packed, const HeadRun& run) {
  const auto parts =
      packed.split_with_sizes({run.queries.count, run.keys.count, run.keys.count}, 1);
  return {parts[0], parts[1], parts[2]};
}

/// The two all-to-alls, between a member's rows of every run and all rows of its own runs.
struct HeadExchange {
  ProcessGroup* group;
  std::vector<HeadRun> runs;
  std::vector<Range> rows;  // by member

  /// `by_run` has this member's rows. Returns all rows, by own run.
  std::vector<at::Tensor> to_heads(const std::vector<at::Tensor>& by_run) const {
    std::vector<ProcessGroup::Outgoing> sends;
    std::vector<ProcessGroup::Incoming> receives;
    for (auto tensor = by_run.begin(); const HeadRun& run : runs) {
      for (int member = 0; run.member == group->rank() && member < group->size(); ++member) {
        receives.push_back({member, {rows[member].count, tensor->size(1), tensor->size(2)}});
      }
      sends.emplace_back(run.member, tensor++->contiguous());
    }
    const std::vector<at::Tensor> parts =
        group->all_to_all(std::move(sends), receives, by_run.front().options()).wait_all();
    std::vector<at::Tensor> wholes;
    for (size_t first = 0; first < parts.size(); first += rows.size()) {
      wholes.push_back(at::cat(at::TensorList(parts).slice(first, rows.size())));
    }
    return wholes;
  }

  /// The reverse, for tensors with `heads(run)` heads that are shaped like those of `like`.
  template <class Heads>
  std::vector<at::Tensor> to_rows(const std::vector<at::Tensor>& by_own_run, const Heads& heads,
                                  const at::Tensor& like) const {
    std::vector<ProcessGroup::Outgoing> sends;
    std::vector<ProcessGroup::Incoming> receives;
    for (const at::Tensor& whole : by_own_run) {
      for (int member = 0; member < group->size(); ++member) {
        sends.emplace_back(member, rows_of(whole, rows[member]));
      }
    }
    receives.reserve(runs.size());
    for (const HeadRun& run : runs) {
      receives.push_back({run.member, {like.size(0), heads(run), like.size(2)}});
    }
    return group->all_to_all(std::move(sends), receives, like.options()).wait_all();
  }
};

/// One of this member's runs, over all rows.
struct OwnRun {
  HeadRun run;
  at::Tensor packed;
  ops::AttentionShape shape;
  ops::Attended attended;
};

at::Tensor backward(const HeadExchange& exchange, const std::vector<OwnRun>& own_runs,
                    const at::Tensor& sinks, const at::Tensor& gradient,
                    const ops::AttentionOperands& gradients) {
  at::Tensor of_sinks = sinks.defined() ? sinks.new_zeros(sinks.sizes(), at::kFloat) : sinks;
  const at::Tensor by_head = gradient.reshape(gradients.query.sizes());
  std::vector<at::Tensor> tensors;
  tensors.reserve(exchange.runs.size());
  for (const HeadRun& run : exchange.runs) tensors.push_back(heads_of(by_head, run.queries));
  tensors = exchange.to_heads(tensors);
  for (auto tensor = tensors.begin(); const auto& [run, packed, shape, attended] : own_runs) {
    const at::Tensor of_output =
        std::exchange(*tensor, packed.new_empty(packed.sizes())).flatten(1);
    ops::attention_backward(of_output, unpack(packed, run), attended, shape,
                            unpack(*tensor++, run));
    if (!sinks.defined()) continue;
    rows_of(of_sinks, run.queries)
        .copy_(sinks_gradient(of_output, attended, rows_of(sinks, run.queries)));
  }
  const auto packed_heads = [](const HeadRun& run) {
    return run.queries.count + 2 * run.keys.count;
  };
  tensors = exchange.to_rows(tensors, packed_heads, gradients.query);

  // Several runs may have read one key head.
  gradients.key.zero_();
  gradients.value.zero_();
  for (auto tensor = tensors.begin(); const HeadRun& run : exchange.runs) {
    const ops::AttentionOperands partial = unpack(*tensor++, run);
    heads_of(gradients.query, run.queries).copy_(partial.query);
    heads_of(gradients.key, run.keys).add_(partial.key);
    heads_of(gradients.value, run.keys).add_(partial.value);
  }
  return of_sinks;
}

}  // namespace

ContextAttended attend_all_to_all(ProcessGroup& group, const ops::AttentionOperands& own,
                                  const ops::AttentionShape& whole, const at::Tensor& sinks) {
  const int64_t all_rows = std::reduce(whole.query_lengths.begin(), whole.query_lengths.end());
  const HeadExchange exchange{&group, split_heads(own.query.size(1), own.key.size(1), group.size()),
                              split_rows(all_rows, group.size()).to_vector()};
  std::vector<at::Tensor> tensors;
  tensors.reserve(exchange.runs.size());
  for (const HeadRun& run : exchange.runs) tensors.push_back(pack(own, run));
  tensors = exchange.to_heads(tensors);

  std::vector<OwnRun> own_runs;
  for (auto tensor = tensors.begin(); const HeadRun& run : exchange.runs) {
    if (run.member != group.rank()) continue;
    OwnRun& each = own_runs.emplace_back(OwnRun{run, *tensor, from_head(whole, run.queries.first)});
    each.attended = with_sinks(ops::attention(unpack(each.packed, run), each.shape),
                               sinks.defined() ? rows_of(sinks, run.queries) : sinks);
    *tensor++ = each.attended.output.view({all_rows, run.queries.count, own.query.size(2)});
  }
  const auto query_heads = [](const HeadRun& run) { return run.queries.count; };
  return {at::cat(exchange.to_rows(tensors, query_heads, own.query), 1).flatten(1),
          [exchange, sinks, own_runs = std::move(own_runs)](
              const at::Tensor& gradient, const ops::AttentionOperands& gradients) {
            return backward(exchange, own_runs, sinks, gradient, gradients);
          }};
}

}  // namespace actorpp::nn
