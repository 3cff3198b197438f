#include "ops/cpu/bf16.hpp"

#include <ATen/EmptyTensor.h>

#include "ops/cpu/support.hpp"
#include "ops/cpu/tuned.hpp"

namespace actorpp::ops::cpu::bf16 {
namespace {

const Kernels& fastest() { return *supported_kernels().front(); }

uint16_t* halves(const at::Tensor& x) { return static_cast<uint16_t*>(x.data_ptr()); }

/// Whether all that one index of the first dimension holds lies together.
bool has_dense_rows(const at::Tensor& x) {
  return x.is_contiguous() ||
         (x.stride(-1) == 1 && (x.dim() == 2 || (x.dim() == 3 && x.stride(1) == x.size(2))));
}

/// Calls body(offset in x, offset in a contiguous copy, count) over `x`, which has dense rows.
template <class Body>
void each_run(const at::Tensor& x, const Body& body) {
  if (x.is_contiguous()) {
    return parallel_for(x.numel(), 1,
                        [&](int64_t begin, int64_t end) { body(begin, begin, end - begin); });
  }
  const int64_t length = x.numel() / x.size(0);
  const int64_t stride = x.stride(0);
  parallel_for(x.size(0), length, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) body(row * stride, row * length, length);
  });
}

at::Tensor wide(const at::Tensor& x) { return widened(fastest(), x); }

AttentionOperands wide(const AttentionOperands& x) {
  return {wide(x.query), wide(x.key), wide(x.value), wide(x.bias)};
}

at::Tensor rounded(const at::Tensor& x) {
  at::Tensor result = empty(x.sizes());
  round_into(fastest(), result, x);
  return result;
}

}  // namespace

at::Tensor empty(at::IntArrayRef sizes) {
  return at::Tensor(at::detail::empty_cpu(sizes, at::kBFloat16));
}

at::Tensor widened(const Kernels& kernels, const at::Tensor& x) {
  if (!x.defined() || !takes(x)) return x;
  if (x.is_non_overlapping_and_dense()) {
    at::Tensor result(at::detail::empty_strided_cpu(x.sizes(), x.strides(), at::kFloat));
    parallel_for(x.numel(), 1, [&, from = halves(x), to = floats(result)](int64_t at, int64_t end) {
      kernels.widen(from + at, to + at, end - at);
    });
    return result;
  }
  if (!has_dense_rows(x)) return x.to(at::kFloat);
  at::Tensor result = empty_floats(x.sizes());
  each_run(x, [&, from = halves(x), to = floats(result)](int64_t at, int64_t dense, int64_t count) {
    kernels.widen(from + at, to + dense, count);
  });
  return result;
}

void round_into(const Kernels& kernels, const at::Tensor& out, const at::Tensor& x) {
  if (!x.is_contiguous() || !has_dense_rows(out)) {
    out.copy_(x);
    return;
  }
  each_run(out, [&, from = floats(x), to = halves(out)](int64_t at, int64_t dense, int64_t count) {
    kernels.narrow(from + dense, to + at, count);
  });
}

void matmul_into(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b,
                 const at::Tensor& addend) {
  if (!takes(out)) return ops::matmul_into(out, wide(a), wide(b), wide(addend));
  round_into(fastest(), out, ops::matmul(wide(a), wide(b), wide(addend)));
}

Normalized norm(NormKind kind, const at::Tensor& x, const at::Tensor& weight,
                const at::Tensor& bias, double epsilon) {
  Normalized result = ops::norm(kind, wide(x), wide(weight), wide(bias), epsilon);
  result.output = rounded(result.output);
  return result;
}

NormGradients norm_backward(NormKind kind, const at::Tensor& gradient, const at::Tensor& x,
                            const at::Tensor& weight, const at::Tensor& statistics,
                            const at::Tensor& addend) {
  NormGradients result =
      ops::norm_backward(kind, wide(gradient), wide(x), wide(weight), statistics, wide(addend));
  result.input = rounded(result.input);
  return result;
}

void rotate(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin, bool inverse) {
  const at::Tensor copy = wide(x);
  ops::rotate(copy, cos, sin, inverse);
  round_into(fastest(), x, copy);
}

at::Tensor activate(Activation function, bool gated, const at::Tensor& x) {
  return rounded(ops::activate(function, gated, wide(x)));
}

at::Tensor activate_backward(Activation function, bool gated, const at::Tensor& gradient,
                             const at::Tensor& x) {
  return rounded(ops::activate_backward(function, gated, wide(gradient), wide(x)));
}

at::Tensor cross_entropy(const at::Tensor& logits, const at::Tensor& targets, double scale) {
  const at::Tensor copy = wide(logits);
  at::Tensor loss = ops::cross_entropy(copy, targets, scale);
  round_into(fastest(), logits, copy);
  return loss;
}

at::Tensor dropout(const at::Tensor& x, std::span<const int64_t> lengths, const Dropout& dropout) {
  return rounded(ops::dropout(wide(x), lengths, dropout));
}

Attended attention(const AttentionOperands& operands, const AttentionShape& shape) {
  Attended result = ops::attention(wide(operands), shape);
  result.output = rounded(result.output);
  return result;
}

void attention_backward(const at::Tensor& gradient, const AttentionOperands& operands,
                        const Attended& attended, const AttentionShape& shape,
                        const AttentionOperands& gradients) {
  const auto room_for = [](const at::Tensor& x) {
    return x.defined() ? empty_floats(x.sizes()) : x;
  };
  const AttentionOperands exact{room_for(gradients.query), room_for(gradients.key),
                                room_for(gradients.value), room_for(gradients.bias)};
  ops::attention_backward(wide(gradient), wide(operands),
                          {wide(attended.output), attended.statistics}, shape, exact);
  for (const auto part : {&AttentionOperands::query, &AttentionOperands::key,
                          &AttentionOperands::value, &AttentionOperands::bias}) {
    if ((exact.*part).defined()) round_into(fastest(), gradients.*part, exact.*part);
  }
}

}  // namespace actorpp::ops::cpu::bf16
