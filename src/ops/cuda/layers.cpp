#include "ops/cuda/fused.hpp"
#include "ops/cuda/launch.hpp"
#include "ops/indices.hpp"

namespace actorpp::ops::cuda::fused {
namespace {

/// `heads` is how many there are in all of the arguments' parts.
void launch_rotate(const at::Tensor& like, int64_t rows, int64_t heads, kernel::Rotate arguments) {
  const int64_t width = like.size(2);
  arguments.width = static_cast<int>(width);
  launch(like, by_packets<kernel::Rotate>(rows, heads * packets_in(width - width / 2), 32),
         arguments);
}

at::Tensor launch_activate(Activation function, bool gated, const at::Tensor& given_gradient,
                           const at::Tensor& given) {
  const at::Tensor x = as_matrix(given);
  const at::Tensor gradient = as_matrix(given_gradient);
  expect_same_type(x, gradient);
  const int64_t width = gated ? x.size(1) / 2 : x.size(1);
  at::Tensor result = x.new_empty({x.size(0), gradient.defined() ? x.size(1) : width});
  launch(x, by_packets<kernel::Activate>(x.size(0), packets_in(width)),
         kernel::Activate{input(x), input(gradient), output(result), function, gated});
  return result;
}

void launch_softmax(const at::Tensor& logits, const kernel::Softmax& arguments) {
  const int64_t threads = threads_for<kernel::Softmax>(packets_in(logits.size(1)) / 4);
  launch(logits, {{logits.size(0), 1, 1}, {threads, 1}}, arguments);
}

}  // namespace

Normalized add_norm(NormKind kind, const at::Tensor& given, const at::Tensor& given_residual,
                    const at::Tensor& given_weight, const at::Tensor& given_bias, double epsilon) {
  const at::Tensor x = as_matrix(given);
  const at::Tensor residual = as_matrix(given_residual);
  const at::Tensor weight = as_matrix(given_weight);
  const at::Tensor bias = as_matrix(given_bias);
  expect_same_type(x, residual, weight, bias);
  Normalized result{x.new_empty(x.sizes()), x.new_empty({x.size(0), 2}, at::kFloat),
                    residual.defined() ? x.new_empty(x.sizes()) : at::Tensor()};
  launch(x, {{x.size(0), 1, 1}, {threads_for<kernel::NormForward>(packets_in(x.size(1))), 1}},
         kernel::NormForward{input(x), input(residual), output(result.sum), input(weight),
                             input(bias), output(result.output), output(result.statistics),
                             kind == NormKind::Layer, static_cast<float>(epsilon)});
  return result;
}

NormGradients norm_backward(NormKind kind, const at::Tensor& given_gradient,
                            const at::Tensor& given, const at::Tensor& given_weight,
                            const at::Tensor& statistics, const at::Tensor& given_addend) {
  const at::Tensor gradient = as_matrix(given_gradient);
  const at::Tensor x = as_matrix(given);
  const at::Tensor weight = as_matrix(given_weight);
  const at::Tensor addend = as_matrix(given_addend);
  expect_same_type(x, gradient, weight, addend);
  const int64_t width = x.size(1);
  const int64_t threads = threads_for<kernel::NormBackward>(packets_in(width));
  const int64_t slices = at::ceil_div(packets_in(width), threads);
  // Enough threads to fill a GPU, and enough rows in a block that its partial sums cost little.
  constexpr int64_t all_threads = 132 * 1024;
  constexpr int64_t least_rows = 8;
  const int64_t partials =
      std::min(at::ceil_div(all_threads, threads * slices), at::ceil_div(x.size(0), least_rows));
  NormGradients result{x.new_empty(x.sizes()), x.new_empty({partials, width}, at::kFloat)};
  if (kind == NormKind::Layer) result.bias = x.new_empty({partials, width}, at::kFloat);
  launch(x, {{slices, partials, 1}, {threads, 1}},
         kernel::NormBackward{input(gradient), input(x), input(weight), input(statistics),
                              input(addend), output(result.input), output(result.weight),
                              output(result.bias)});
  return result;
}

void add_rows(const at::Tensor& sum, const at::Tensor& given) {
  using kernel::AddRows;
  TORCH_CHECK(sum.scalar_type() == at::kFloat, "sums are in fp32, not in ", sum.scalar_type());
  const at::Tensor rows = as_matrix(given);
  const AddRows arguments{input(rows), output(sum)};
  const int64_t threads = threads_for<AddRows>(arguments.rows.rows * packets_in(AddRows::columns));
  launch(rows, {{at::ceil_div<int64_t>(sum.numel(), AddRows::columns), 1, 1}, {threads, 1}},
         arguments);
}

void rotate(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin, bool inverse) {
  if (!is_matrix(x) || !is_matrix(cos) || !is_matrix(sin)) {
    return reference::rotate(x, cos, sin, inverse);
  }
  launch_rotate(x, x.size(0), x.size(1),
                {.from = {input(x)},
                 .to = {output(x)},
                 .cos = input(cos),
                 .sin = input(sin),
                 .inverse = inverse});
}

void copy_gradients(const AttentionOperands& from, const AttentionOperands& to,
                    const at::Tensor& cos, const at::Tensor& sin) {
  const auto tensors = {from.query, from.key, from.value, to.query, to.key, to.value, cos, sin};
  if (!std::ranges::all_of(tensors, is_matrix))
    return reference::copy_gradients(from, to, cos, sin);
  expect_same_type(from.query, from.key, from.value, to.query, to.key, to.value);
  launch_rotate(to.query, std::max(to.query.size(0), to.key.size(0)),
                to.query.size(1) + 2 * to.key.size(1),
                {.from = {input(from.query), input(from.key), input(from.value)},
                 .to = {output(to.query), output(to.key), output(to.value)},
                 .cos = input(cos),
                 .sin = input(sin),
                 .inverse = true});
}

at::Tensor activate(Activation function, bool gated, const at::Tensor& x) {
  return launch_activate(function, gated, {}, x);
}

at::Tensor activate_backward(Activation function, bool gated, const at::Tensor& gradient,
                             const at::Tensor& x) {
  return launch_activate(function, gated, gradient, x);
}

at::Tensor dropout(const at::Tensor& given, std::span<const int64_t> lengths,
                   const Dropout& dropout) {
  const at::Tensor x = as_matrix(given);
  std::vector<int64_t> keys;
  keys.reserve(x.size(0));
  for (size_t sequence = 0; sequence < lengths.size(); ++sequence) {
    for (int64_t row = 0; row < lengths[sequence]; ++row) {
      keys.push_back(static_cast<int64_t>(key_from(dropout.keys[sequence], row, 0)));
    }
  }
  const at::Tensor row_keys = index_tensor(keys, x.device());
  at::Tensor result = x.new_empty(x.sizes());
  launch(x, by_packets<kernel::DropElements>(x.size(0), packets_in(x.size(1))),
         kernel::DropElements{input(x), input(row_keys), output(result),
                              dropout_rule(dropout.probability)});
  return result;
}

at::Tensor cross_entropy(const at::Tensor& logits, const at::Tensor& targets, double scale) {
  const at::Tensor losses = logits.new_empty({logits.size(0)}, at::kDouble);
  launch_softmax(logits, {.logits = output(logits),
                          .targets = input(targets),
                          .results = output(losses),
                          .scale = static_cast<float>(scale)});
  return losses.sum();
}

at::Tensor log_sum_exp(const at::Tensor& logits) {
  at::Tensor log_sums = logits.new_empty({logits.size(0)}, at::kDouble);
  launch_softmax(logits, {.logits = input(logits), .results = output(log_sums)});
  return log_sums;
}

void exponentiate(const at::Tensor& logits, const at::Tensor& given_shifts, double scale) {
  const at::Tensor shifts = given_shifts.contiguous();
  launch_softmax(
      logits,
      {.logits = output(logits), .shifts = input(shifts), .scale = static_cast<float>(scale)});
}

}  // namespace actorpp::ops::cuda::fused
