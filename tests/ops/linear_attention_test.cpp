// The chunked forms, against the definitions token by token and autograd's gradients of those.
#include "ops/linear_attention.hpp"

#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/conv1d.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/stack.h>

#include <array>
#include <numeric>
#include <vector>

#include "tests/ops/support.hpp"

namespace actorpp::ops::testing {
namespace {

constexpr std::array delta_parts = {&DeltaOperands::query, &DeltaOperands::key,
                                    &DeltaOperands::value, &DeltaOperands::log_decay,
                                    &DeltaOperands::beta};

template <class Change>
DeltaOperands with_each(DeltaOperands x, const Change& change) {
  for (const auto part : delta_parts) x.*part = change(x.*part);
  return x;
}

struct DeltaCase {
  std::vector<int64_t> lengths;
  int64_t key_heads;
  int64_t value_heads;
  int64_t key_width;
  int64_t value_width;
  double decay;  // the scale of its logarithm

  DeltaOperands operands() const {
    const int64_t tokens = std::reduce(lengths.begin(), lengths.end());
    const auto keys = normal({tokens, 2 * key_heads, key_width}, 1).chunk(2, 1);
    return {keys[0], keys[1], normal({tokens, value_heads, value_width}, 2),
            normal({tokens, value_heads}, 3).abs().mul(-decay),
            normal({tokens, value_heads}, 4, 3).sigmoid()};
  }
};

at::Tensor token_by_token(const DeltaOperands& x, const std::vector<int64_t>& lengths) {
  const auto unit = [&](const at::Tensor& heads) {
    return heads.div(heads.square().sum(2, /*keepdim=*/true).add(delta_norm_epsilon).sqrt())
        .repeat_interleave(x.value.size(1) / heads.size(1), 1)
        .unsqueeze(3)
        .unbind();
  };
  const std::vector<at::Tensor> queries = unit(x.query);
  const std::vector<at::Tensor> keys = unit(x.key);
  std::vector<at::Tensor> outputs;
  for (const int64_t length : lengths) {
    at::Tensor state = x.value.new_zeros({x.value.size(1), x.key.size(2), x.value.size(2)});
    for (int64_t position = 0; position < length; ++position) {
      const auto row = std::ssize(outputs);
      state = state.mul(x.log_decay[row].exp().view({-1, 1, 1}));
      const at::Tensor surprise = x.value[row].sub(state.mul(keys[row]).sum(1));
      state = state.add(keys[row].mul(surprise.mul(x.beta[row].unsqueeze(1)).unsqueeze(1)));
      outputs.push_back(state.mul(queries[row]).sum(1).flatten());
    }
  }
  return at::stack(outputs).div(std::sqrt(x.key.size(2)));
}

TEST_CASE("the gated delta rule in chunks is the rule token by token, forward and backward") {
  const DeltaCase cases[] = {{{1}, 1, 1, 1, 1, 1},
                             {{3, 0, 33, 64}, 2, 4, 5, 7, 0.1},
                             {{150}, 1, 3, 32, 48, 0.01},
                             {{70, 2}, 2, 2, 17, 16, 40}};  // a chunk's decay underflows
  for (const DeltaCase& test : cases) {
    CAPTURE(test.key_width);
    const DeltaOperands x = test.operands();
    const DeltaOperands leaves =
        with_each(x, [](const at::Tensor& part) { return wide(part).requires_grad_(); });
    const at::Tensor expected = token_by_token(leaves, test.lengths);
    const at::Tensor arrived = normal(expected.sizes(), 5);
    expected.backward(wide(arrived));
    const auto check = [&](const at::Tensor& output, const DeltaOperands& of, double limit) {
      CHECK(error(output, expected.detach()) < limit);
      for (const auto part : delta_parts) CHECK(error(of.*part, (leaves.*part).grad()) < limit);
    };
    const auto unwritten = [](const at::Tensor& part) { return part.new_full(part.sizes(), NAN); };

    const DeltaOperands exact = with_each(x, [](const at::Tensor& part) { return wide(part); });
    const DeltaOperands of_exact = with_each(exact, unwritten);
    gated_delta_rule_backward(wide(arrived), exact, test.lengths, of_exact);
    check(gated_delta_rule(exact, test.lengths, {}), of_exact, 1e-11);
    on_every_instruction_set([&](const cpu::Kernels& kernels) {
      const DeltaOperands of = with_each(x, unwritten);
      cpu::gated_delta_rule_backward(kernels, arrived, x, test.lengths, of);
      // fp32 holds a chunk's summed logarithms of the decay less well as they grow.
      check(cpu::gated_delta_rule(kernels, x, test.lengths, {}), of, test.decay > 1 ? 1e-4 : 1e-5);
    });
  }
}

TEST_CASE("a state carries the gated delta rule from one call to the next") {
  const DeltaOperands x = DeltaCase{{100}, 1, 2, 9, 20, 0.05}.operands();
  const at::Tensor whole = gated_delta_rule(x, std::array<int64_t, 1>{100}, {});
  const at::Tensor state = whole.new_zeros({2, 9, 20});
  int64_t first = 0;
  for (const int64_t count : {40, 1, 1, 58}) {
    const auto rows = [&](const at::Tensor& part) { return part.narrow(0, first, count); };
    CHECK(error(gated_delta_rule(with_each(x, rows), std::array{count}, state), rows(whole)) <
          1e-5);
    first += count;
  }
}

TEST_CASE("the causal convolution is ATen's over each sequence alone") {
  const std::vector<int64_t> lengths = {1, 9, 2, 70};
  for (const auto& [channels, taps] : {std::pair<int64_t, int64_t>(1, 1), {37, 4}, {64, 3}}) {
    const at::Tensor x = normal({82, channels + 3}, 1).narrow(1, 2, channels);
    const at::Tensor weight = normal({channels, taps}, 2);
    const at::Tensor arrived = normal(x.sizes(), 3);
    const at::Tensor input = wide(x).requires_grad_();
    const at::Tensor filters = wide(weight).requires_grad_();
    std::vector<at::Tensor> parts = input.split_with_sizes(lengths);
    for (at::Tensor& part : parts) {
      part = at::conv1d(at::constant_pad_nd(part.t(), {taps - 1, 0}), filters.unsqueeze(1), {}, 1,
                        at::IntArrayRef{0}, 1, channels)
                 .t();
    }
    const at::Tensor expected = at::silu(at::cat(parts));
    expected.backward(wide(arrived));
    const auto check = [&](const at::Tensor& output, const ConvolutionGradients& of, double limit) {
      CHECK(error(output, expected.detach()) < limit);
      CHECK(error(of.input, input.grad()) < limit);
      CHECK(error(of.weight, filters.grad()) < limit);
    };
    check(causal_convolution(wide(x), wide(weight), lengths),
          causal_convolution_backward(wide(arrived), wide(x), wide(weight), lengths), 1e-12);
    on_every_instruction_set([&](const cpu::Kernels& kernels) {
      check(cpu::causal_convolution(kernels, x, weight, lengths),
            cpu::causal_convolution_backward(kernels, arrived, x, weight, lengths), 3e-6);
    });
  }
}

}  // namespace
}  // namespace actorpp::ops::testing
