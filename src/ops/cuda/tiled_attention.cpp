#include <bit>

#include "ops/cuda/fused.hpp"
#include "ops/cuda/launch.hpp"
#include "ops/indices.hpp"
#include "ops/sequences.hpp"

namespace actorpp::ops::cuda::fused {
namespace {

/// What the three kernels share.
class TiledCall {
 public:
  TiledCall(const AttentionOperands& given, const AttentionShape& shape)
      : shape_(shape),
        operands_{as_matrix(given.query), as_matrix(given.key), as_matrix(given.value),
                  as_matrix(given.bias)} {
    const auto& [query, key, value, bias] = operands_;
    expect_same_type(query, key, value, bias);
    using Row = std::array<int64_t, 6>;
    std::vector<int64_t> table;
    for (const Sequence& sequence : sequences_of(shape)) {
      std::ranges::copy(std::bit_cast<Row>(sequence), std::back_inserter(table));
    }
    sequences_ = index_tensor(table, query.device()).view({-1, std::tuple_size_v<Row>});
    arguments = {.sequences = input(sequences_),
                 .query = input(query),
                 .key = input(key),
                 .value = input(value),
                 .bias = input(bias),
                 .width = static_cast<int>(query.size(2)),
                 .group = static_cast<int>(query.size(1) / key.size(1)),
                 .causal = shape.causal,
                 .window = static_cast<int>(shape.window),
                 .scale = static_cast<float>(shape.scale),
                 .dropout = dropout_rule(shape.dropout.probability)};
  }

  template <class Kernel>
  void over_queries() {
    run<Kernel>(operands_.query, shape_.query_lengths);
  }
  template <class Kernel>
  void over_keys() {
    run<Kernel>(operands_.key, shape_.key_lengths);
  }

  kernel::Attention arguments;

 private:
  template <class Kernel>
  void run(const at::Tensor& rows, const std::vector<int64_t>& lengths) {
    constexpr int64_t tile = Kernel::tile;
    const int64_t tiles = at::ceil_div(std::ranges::max(lengths), tile);
    if (tiles == 0) return;
    arguments.tiles = static_cast<int>(tiles);
    launch(rows,
           {{std::ssize(lengths) * tiles, rows.size(1), at::ceil_div(rows.size(2), tile)},
            {Kernel::max_threads, 1}},
           Kernel{arguments});
  }

  const AttentionShape& shape_;
  AttentionOperands operands_;
  at::Tensor sequences_;
};

}  // namespace

Attended attention(const AttentionOperands& operands, const AttentionShape& shape) {
  const at::Tensor& query = operands.query;
  TiledCall call(operands, shape);
  Attended result{query.new_empty({query.size(0), query.size(1) * query.size(2)}),
                  query.new_empty({query.size(1), query.size(0)}, at::kFloat)};
  call.arguments.output = output(result.output);
  call.arguments.statistics = output(result.statistics);
  call.over_queries<kernel::AttentionForward>();
  return result;
}

void attention_backward(const at::Tensor& given_gradient, const AttentionOperands& operands,
                        const Attended& given, const AttentionShape& shape,
                        const AttentionOperands& gradients) {
  const at::Tensor gradient = as_matrix(given_gradient);
  const Attended attended{as_matrix(given.output), as_matrix(given.statistics)};
  const auto writable = [](const at::Tensor& x) {
    return is_matrix(x) ? x : x.new_empty(x.sizes());
  };
  AttentionOperands found{writable(gradients.query), writable(gradients.key),
                          writable(gradients.value)};
  if (gradients.bias.defined()) found.bias = gradient.new_zeros(gradients.bias.sizes(), at::kFloat);
  expect_same_type(operands.query, gradient, attended.output, found.query, found.key, found.value);
  const at::Tensor deltas = gradient.new_empty(attended.statistics.sizes(), at::kFloat);

  TiledCall call(operands, shape);
  call.arguments.output = input(attended.output);
  call.arguments.statistics = input(attended.statistics);
  call.arguments.of_output = input(gradient);
  call.arguments.deltas = output(deltas);
  call.arguments.of_query = output(found.query);
  call.arguments.of_key = output(found.key);
  call.arguments.of_value = output(found.value);
  call.arguments.of_bias = output(found.bias);
  call.over_queries<kernel::AttentionQueryBackward>();
  call.over_keys<kernel::AttentionKeyBackward>();

  for (const auto part : {&AttentionOperands::query, &AttentionOperands::key,
                          &AttentionOperands::value, &AttentionOperands::bias}) {
    if (!(found.*part).is_same(gradients.*part)) (gradients.*part).copy_(found.*part);
  }
}

}  // namespace actorpp::ops::cuda::fused
