#include "ops/ops.hpp"

#include <algorithm>
#include <array>
#include <numeric>

#include "device/operator_scope.hpp"
#include "ops/cpu/gemm.hpp"
#include "ops/cpu/halves.hpp"
#include "ops/cpu/support.hpp"
#include "ops/cpu/tuned.hpp"
#include "ops/cuda/attention.hpp"
#include "ops/cuda/kernel_table.hpp"
#include "ops/expect.hpp"
#include "ops/reference/reference.hpp"
#include "ops/softmax.hpp"

// Each operation checks its shapes, since the tuned kernels trust them, and then picks a path.
// For bf16 and fp16 on the CPU it widens its operands, runs in fp32, and rounds its result once,
// which is what a GPU's kernels do in registers.
namespace actorpp::ops {
namespace {

namespace halves = cpu::halves;

using cpu::kernels;
using cuda::kernels_for;

bool is_cpu_float(const at::Tensor& x) { return x.is_cpu() && x.scalar_type() == at::kFloat; }

// Whether the tuned kernels take these tensors. Undefined ones do not count.
bool tuned(const auto&... tensors) {
  return ((!tensors.defined() || is_cpu_float(tensors)) && ...);
}
bool tuned_in_place(const auto&... tensors) {
  return tuned(tensors...) && ((!tensors.defined() || tensors.is_contiguous()) && ...);
}
bool tuned_by_rows(const auto&... tensors) {
  return tuned(tensors...) &&
         ((!tensors.defined() || tensors.size(-1) <= 1 || tensors.stride(-1) == 1) && ...);
}
bool tuned_logits(const at::Tensor& x) {
  return x.is_contiguous() && (tuned(x) || halves::takes(x));
}

at::Tensor dense(const at::Tensor& x) { return x.defined() ? x.contiguous() : x; }

at::Tensor wide(const at::Tensor& x) { return halves::widened(kernels(), x); }
AttentionOperands wide(const AttentionOperands& x) {
  return {wide(x.query), wide(x.key), wide(x.value), wide(x.bias)};
}

/// To the type of `like`.
at::Tensor rounded(const at::Tensor& like, const at::Tensor& x) {
  at::Tensor result = halves::empty(x.sizes(), like.scalar_type());
  halves::round_into(kernels(), result, x);
  return result;
}
// Statistics and the gradients of weights stay in fp32.
Normalized rounded(const at::Tensor& like, const Normalized& x) {
  return {rounded(like, x.output), x.statistics};
}
Attended rounded(const at::Tensor& like, const Attended& x) {
  return {rounded(like, x.output), x.statistics};
}
NormGradients rounded(const at::Tensor& like, const NormGradients& x) {
  return {rounded(like, x.input), x.weight, x.bias};
}

void expect_packed(const char* name, const at::Tensor& x, std::span<const int64_t> lengths,
                   const Dropout& dropout) {
  TORCH_CHECK(std::ranges::all_of(lengths, [](int64_t length) { return length >= 0; }) &&
                  std::reduce(lengths.begin(), lengths.end()) == x.size(0),
              name, " has ", x.size(0), " rows for sequences of ",
              at::IntArrayRef(lengths.data(), lengths.size()));
  TORCH_CHECK(dropout.probability == 0 || dropout.keys.size() == lengths.size(), "dropout has ",
              dropout.keys.size(), " keys for ", lengths.size(), " sequences");
}

void check_attention(const AttentionOperands& operands, const AttentionShape& shape) {
  const auto& [query, key, value, bias] = operands;
  expect_dimensions("the query", query, 3);
  expect("the key", key, {key.size(0), key.size(1), query.size(2)});
  expect("the value", value, key.sizes());
  TORCH_CHECK(key.size(1) > 0 && query.size(1) % key.size(1) == 0, key.size(1),
              " key heads do not divide ", query.size(1), " heads");
  expect_packed("the query", query, shape.query_lengths, shape.dropout);
  expect_packed("the key", key, shape.key_lengths, shape.dropout);
  TORCH_CHECK(shape.query_lengths.size() == shape.key_lengths.size(),
              "queries and keys differ in their count of sequences");
  TORCH_CHECK(shape.whole_query_lengths.empty() ||
                  shape.whole_query_lengths.size() == shape.query_lengths.size(),
              "queries and their wholes differ in their count of sequences");
  TORCH_CHECK(shape.causal || shape.window == 0, "only causal attention has a window");
  if (bias.defined()) expect("the bias", bias, {query.size(1), bias.size(-1)});
  for (size_t index = 0; index < shape.key_lengths.size(); ++index) {
    const int64_t queries = shape.query_lengths[index];
    const int64_t keys = shape.key_lengths[index];
    TORCH_CHECK(!shape.causal || queries <= keys, queries, " causal queries have only ", keys,
                " keys");
    TORCH_CHECK(!bias.defined() || 2 * std::max(queries, keys) - 1 <= bias.size(1),
                "a bias of shape ", bias.sizes(), " does not reach across ",
                std::max(queries, keys), " positions");
  }
}

void check_attention_backward(const at::Tensor& gradient, const AttentionOperands& operands,
                              const Attended& attended, const AttentionShape& shape,
                              const AttentionOperands& gradients) {
  check_attention(operands, shape);
  const at::Tensor& query = operands.query;
  expect("the output", attended.output, {query.size(0), query.size(1) * query.size(2)});
  expect("the statistics", attended.statistics, {query.size(1), query.size(0)});
  expect("the output's gradient", gradient, attended.output.sizes());
  expect("the query's gradient", gradients.query, query.sizes());
  expect("the key's gradient", gradients.key, operands.key.sizes());
  expect("the value's gradient", gradients.value, operands.key.sizes());
  expect_if_defined("the bias's gradient", gradients.bias, operands.bias.sizes());
}

/// Of the forward, without the scores that a causal mask hides.
double attention_flops(const AttentionOperands& operands, const AttentionShape& shape) {
  double scores = 0;
  for (size_t index = 0; index < shape.key_lengths.size(); ++index) {
    const auto queries = static_cast<double>(shape.query_lengths[index]);
    const double seen = shape.key_lengths[index] - (shape.causal ? (queries - 1) / 2 : 0);
    scores += queries * (shape.window > 0 ? std::min<double>(seen, shape.window) : seen);
  }
  return 4 * scores * operands.query.size(1) * operands.query.size(2);
}

// Computing the scores again does not count, as it does not in MFU.
OperatorScope attention_backward_scope(const AttentionOperands& x, const AttentionShape& shape) {
  return {"attention backward", 2 * attention_flops(x, shape),
          4 * (x.query.nbytes() + x.key.nbytes())};
}

bool tuned_attention(const AttentionOperands& x) {
  return tuned_by_rows(x.query, x.key, x.value, x.bias);
}

void expect_normalized(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias) {
  expect_dimensions("the input", x, 2);
  expect("the weight", weight, {x.size(1)});
  expect_if_defined("the bias", bias, {x.size(1)});
}

void expect_angles(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin) {
  expect_dimensions("the input", x, 3);
  expect("the cosines", cos, {x.size(0), x.size(2) / 2});
  expect("the sines", sin, cos.sizes());
}

void check_activated(bool gated, const at::Tensor& x) {
  expect_dimensions("the input", x, 2);
  TORCH_CHECK(!gated || x.size(1) % 2 == 0, "a gated input of ", x.size(1),
              " columns has no halves");
}

}  // namespace

void round_into(const at::Tensor& out, const at::Tensor& x) {
  expect("the rounded copy", out, x.sizes());
  const OperatorScope scope("cast", 0, out, x);
  if (halves::takes(out) && tuned(x)) return halves::round_into(kernels(), out, x);
  out.copy_(x);
}

void matmul_into(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b,
                 const at::Tensor& addend) {
  expect_dimensions("the left factor", a, 2);
  expect("the right factor", b, {a.size(1), b.size(-1)});
  expect("the product", out, {a.size(0), b.size(1)});
  if (addend.defined() && addend.sizes() != out.sizes()) {
    TORCH_CHECK(addend.numel() == b.size(1) && addend.size(-1) == b.size(1), "an addend of shape ",
                addend.sizes(), " does not fit a product of ", out.sizes());
  }
  const OperatorScope scope("matmul", 2.0 * out.numel() * a.size(1), out, a, b, addend);
  if (a.is_cuda()) return kernels_for(a).matmul_into(out, a, b, addend);
  if (a.is_cpu()) return cpu::gemm_into(out, a, b, addend);
  reference::matmul_into(out, a, b, addend);
}

at::Tensor matmul(const at::Tensor& a, const at::Tensor& b, const at::Tensor& addend) {
  const int64_t sizes[] = {a.size(0), b.size(1)};
  at::Tensor out = tuned(a)           ? cpu::empty_floats(sizes)
                   : halves::takes(a) ? halves::empty(sizes, a.scalar_type())
                                      : a.new_empty(sizes);
  matmul_into(out, a, b, addend);
  return out;
}

Normalized norm(NormKind kind, const at::Tensor& x, const at::Tensor& weight,
                const at::Tensor& bias, double epsilon) {
  expect_normalized(x, weight, bias);
  const OperatorScope scope("norm", 0, x, x);
  if (x.is_cuda()) return kernels_for(x).add_norm(kind, x, {}, weight, bias, epsilon);
  if (halves::takes(x)) return rounded(x, norm(kind, wide(x), wide(weight), wide(bias), epsilon));
  if (!tuned(x, weight, bias)) return reference::norm(kind, x, weight, bias, epsilon);
  return cpu::norm(kernels(), kind, dense(x), dense(weight), dense(bias), epsilon);
}

Normalized add_norm(NormKind kind, const at::Tensor& x, const at::Tensor& residual,
                    const at::Tensor& weight, const at::Tensor& bias, double epsilon) {
  expect_normalized(x, weight, bias);
  expect("the residual", residual, x.sizes());
  const OperatorScope scope("norm", 0, x, x, x, x);
  if (x.is_cuda()) return kernels_for(x).add_norm(kind, x, residual, weight, bias, epsilon);
  const at::Tensor sum = x.add(residual);
  Normalized result = norm(kind, sum, weight, bias, epsilon);
  result.sum = sum;
  return result;
}

NormGradients norm_backward(NormKind kind, const at::Tensor& gradient, const at::Tensor& x,
                            const at::Tensor& weight, const at::Tensor& statistics,
                            const at::Tensor& addend) {
  expect_dimensions("the input", x, 2);
  expect("the gradient", gradient, x.sizes());
  expect("the weight", weight, {x.size(1)});
  expect("the statistics", statistics, {x.size(0), 2});
  expect_if_defined("the addend", addend, x.sizes());
  const OperatorScope scope("norm backward", 0, x, x, x, addend);
  if (x.is_cuda())
    return kernels_for(x).norm_backward(kind, gradient, x, weight, statistics, addend);
  if (halves::takes(x))
    return rounded(
        x, norm_backward(kind, wide(gradient), wide(x), wide(weight), statistics, wide(addend)));
  if (!tuned(gradient, x, weight, statistics, addend))
    return reference::norm_backward(kind, gradient, x, weight, statistics, addend);
  return cpu::norm_backward(kernels(), kind, dense(gradient), dense(x), dense(weight),
                            dense(statistics), dense(addend));
}

void add_rows(const at::Tensor& sum, const at::Tensor& rows) {
  expect("the sum", sum, {rows.size(-1)});
  const OperatorScope scope("bias gradient", 0, sum, sum, rows);
  kernels_for(rows).add_rows(sum, rows);
}

void rotate(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin, bool inverse) {
  expect_angles(x, cos, sin);
  const OperatorScope scope("rotary", 0, x, x, cos, sin);
  if (x.is_cuda()) return kernels_for(x).rotate(x, cos, sin, inverse);
  if (halves::takes(x)) {
    const at::Tensor copy = wide(x);
    rotate(copy, cos, sin, inverse);
    return round_into(x, copy);
  }
  if (!tuned_by_rows(x) || !tuned(cos, sin)) return reference::rotate(x, cos, sin, inverse);
  cpu::rotate(kernels(), x, dense(cos), dense(sin), inverse);
}

at::Tensor activate(Activation function, bool gated, const at::Tensor& x) {
  check_activated(gated, x);
  const OperatorScope scope("activation", 0, x, x.nbytes() / (gated ? 2 : 1));
  if (x.is_cuda()) return kernels_for(x).activate(function, gated, x);
  if (halves::takes(x)) return rounded(x, activate(function, gated, wide(x)));
  if (!tuned(x)) return reference::activate(function, gated, x);
  return cpu::activate(kernels(), function, gated, dense(x));
}

at::Tensor activate_backward(Activation function, bool gated, const at::Tensor& gradient,
                             const at::Tensor& x) {
  check_activated(gated, x);
  expect("the gradient", gradient, {x.size(0), gated ? x.size(1) / 2 : x.size(1)});
  const OperatorScope scope("activation backward", 0, gradient, x, x);
  if (x.is_cuda()) return kernels_for(x).activate_backward(function, gated, gradient, x);
  if (halves::takes(x))
    return rounded(x, activate_backward(function, gated, wide(gradient), wide(x)));
  if (!tuned(gradient, x)) return reference::activate_backward(function, gated, gradient, x);
  return cpu::activate_backward(kernels(), function, gated, dense(gradient), dense(x));
}

at::Tensor cross_entropy(const at::Tensor& logits, const at::Tensor& targets, double scale) {
  expect_dimensions("the logits", logits, 2);
  expect("the targets", targets, {logits.size(0)});
  const OperatorScope scope("cross-entropy", 0, logits, logits);
  if (logits.is_cuda()) return kernels_for(logits).cross_entropy(logits, targets, scale);
  if (halves::takes(logits)) {
    const at::Tensor copy = wide(logits);
    at::Tensor loss = cross_entropy(copy, targets, scale);
    round_into(logits, copy);
    return loss;
  }
  if (!tuned_in_place(logits) || !targets.is_cpu())
    return reference::cross_entropy(logits, targets, scale);
  return cpu::cross_entropy(kernels(), logits, dense(targets), scale);
}

at::Tensor log_sum_exp(const at::Tensor& logits) {
  TORCH_CHECK(logits.dim() == 2 && logits.size(1) > 0, "logits cannot have shape ", logits.sizes());
  const OperatorScope scope("cross-entropy", 0, logits);
  if (logits.is_cuda()) return kernels_for(logits).log_sum_exp(logits);
  if (!tuned_logits(logits)) return reference::log_sum_exp(logits);
  return cpu::log_sum_exp(kernels(), wide(logits));
}

void exponentiate(const at::Tensor& logits, const at::Tensor& shifts, double scale) {
  TORCH_CHECK(logits.dim() == 2 && shifts.numel() == logits.size(0), "shifts of shape ",
              shifts.sizes(), " do not fit logits of ", logits.sizes());
  const OperatorScope scope("cross-entropy", 0, logits, logits);
  if (logits.is_cuda()) return kernels_for(logits).exponentiate(logits, shifts, scale);
  if (!tuned_logits(logits)) return reference::exponentiate(logits, shifts, scale);
  const at::Tensor copy = wide(logits);
  cpu::exponentiate(kernels(), copy, shifts.contiguous(), scale);
  if (!copy.is_same(logits)) round_into(logits, copy);
}

void fill_normal(const at::Tensor& out, uint64_t key, double deviation) {
  if (!tuned_in_place(out)) return reference::fill_normal(out, key, deviation);
  cpu::fill_normal(kernels(), out, key, deviation);
}

void fill_uniform(const at::Tensor& out, uint64_t key, double bound) {
  if (!tuned_in_place(out)) return reference::fill_uniform(out, key, bound);
  cpu::fill_uniform(kernels(), out, key, bound);
}

at::Tensor dropout(const at::Tensor& x, std::span<const int64_t> lengths, const Dropout& dropout) {
  if (dropout.probability == 0) return x;
  expect_dimensions("the input", x, 2);
  expect_packed("the input", x, lengths, dropout);
  const OperatorScope scope("dropout", 0, x, x);
  if (x.is_cuda()) return kernels_for(x).dropout(x, lengths, dropout);
  if (halves::takes(x)) return rounded(x, ops::dropout(wide(x), lengths, dropout));
  if (!tuned(x)) return reference::dropout(x, lengths, dropout);
  return cpu::dropout(kernels(), dense(x), lengths, dropout);
}

Attended attention(const AttentionOperands& operands, const AttentionShape& shape) {
  check_attention(operands, shape);
  const OperatorScope scope("attention", attention_flops(operands, shape), operands.query,
                            operands.query, operands.key, operands.value);
  if (operands.query.is_cuda()) return cuda::attention(operands, shape);
  if (halves::takes(operands.query))
    return rounded(operands.query, attention(wide(operands), shape));
  if (!tuned_attention(operands)) return reference::attention(operands, shape);
  return cpu::attention(kernels(), operands, shape);
}

void attention_backward(const at::Tensor& gradient, const AttentionOperands& operands,
                        const Attended& attended, const AttentionShape& shape,
                        const AttentionOperands& gradients) {
  check_attention_backward(gradient, operands, attended, shape, gradients);
  const at::Tensor& query = operands.query;
  const OperatorScope scope = attention_backward_scope(operands, shape);
  if (query.is_cuda())
    return cuda::attention_backward(gradient, operands, attended, shape, gradients, {}, {});
  if (halves::takes(query)) {
    constexpr std::array parts = {&AttentionOperands::query, &AttentionOperands::key,
                                  &AttentionOperands::value, &AttentionOperands::bias};
    AttentionOperands exact;
    for (const auto part : parts) {
      if ((gradients.*part).defined()) exact.*part = cpu::empty_floats((gradients.*part).sizes());
    }
    attention_backward(wide(gradient), wide(operands), {wide(attended.output), attended.statistics},
                       shape, exact);
    for (const auto part : parts) {
      if ((exact.*part).defined()) round_into(gradients.*part, exact.*part);
    }
    return;
  }
  if (!tuned_attention(operands) || !tuned_attention(gradients) ||
      !tuned(gradient, attended.output, attended.statistics)) {
    return reference::attention_backward(gradient, operands, attended, shape, gradients);
  }
  cpu::attention_backward(kernels(), dense(gradient), operands,
                          {dense(attended.output), dense(attended.statistics)}, shape, gradients);
}

void rotary_attention_backward(const at::Tensor& gradient, const AttentionOperands& operands,
                               const Attended& attended, const AttentionShape& shape,
                               const AttentionOperands& gradients, const at::Tensor& cos,
                               const at::Tensor& sin) {
  if (!gradient.is_cuda()) {
    attention_backward(gradient, operands, attended, shape, gradients);
    for (const at::Tensor& x : {gradients.query, gradients.key}) rotate(x, cos, sin, true);
    return;
  }
  check_attention_backward(gradient, operands, attended, shape, gradients);
  for (const at::Tensor& x : {gradients.query, gradients.key}) expect_angles(x, cos, sin);
  const OperatorScope scope = attention_backward_scope(operands, shape);
  cuda::attention_backward(gradient, operands, attended, shape, gradients, cos, sin);
}

void adamw(const at::Tensor& weight, const at::Tensor& gradient, const at::Tensor& average,
           const at::Tensor& square_average, const UpdateRule& rule, const AdamRule& adam,
           const at::Tensor& rounded) {
  expect("the gradient", gradient, weight.sizes());
  expect("the average", average, weight.sizes());
  expect("the square average", square_average, weight.sizes());
  expect_if_defined("the rounded copy", rounded, weight.sizes());
  const OperatorScope scope("adamw", 0, weight, weight, gradient, gradient, average, average,
                            square_average, square_average, rounded);
  if (!tuned_in_place(weight, gradient, average, square_average)) {
    return kernels_for(rounded.defined() ? rounded : weight)
        .adamw(weight, gradient, average, square_average, rule, adam, rounded);
  }
  cpu::adamw(kernels(), weight, gradient, average, square_average, rule, adam, rounded);
}

void sgd(const at::Tensor& weight, const at::Tensor& gradient, const at::Tensor& velocity,
         const UpdateRule& rule, double momentum) {
  expect("the gradient", gradient, weight.sizes());
  expect_if_defined("the velocity", velocity, weight.sizes());
  const OperatorScope scope("sgd", 0, weight, weight, gradient, gradient, velocity, velocity);
  if (!tuned_in_place(weight, gradient, velocity))
    return reference::sgd(weight, gradient, velocity, rule, momentum);
  cpu::sgd(kernels(), weight, gradient, velocity, rule, momentum);
}

at::Tensor sum_of_squares(const at::Tensor& flat) {
  const OperatorScope scope("gradient norm", 0, flat);
  if (flat.is_cuda()) return kernels_for(flat).sum_of_squares(flat);
  if (!tuned(flat)) return reference::sum_of_squares(flat);
  return cpu::sum_of_squares(kernels(), dense(flat));
}

}  // namespace actorpp::ops
