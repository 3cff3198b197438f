#include <algorithm>
#include <numeric>
#include <vector>

#include "ops/cpu/support.hpp"
#include "ops/cpu/tuned.hpp"

namespace actorpp::ops::cpu {
namespace {

template <class Body>
void each_row(int64_t rows, int64_t width, const Body& body) {
  parallel_for(rows, width, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) body(row);
  });
}

NormRows norm_rows(NormKind kind, const at::Tensor& x, const at::Tensor& weight,
                   const at::Tensor& statistics) {
  return {floats(x), floats(weight), floats(statistics),
          x.size(0), x.size(1),      kind == NormKind::Layer};
}

}  // namespace

Normalized norm(const Kernels& kernels, NormKind kind, const at::Tensor& x,
                const at::Tensor& weight, const at::Tensor& bias, double epsilon) {
  Normalized result{empty_floats(x.sizes()), empty_floats({x.size(0), 2})};
  const NormRows rows = norm_rows(kind, x, weight, result.statistics);
  parallel_for(rows.rows, rows.width, [&](int64_t begin, int64_t end) {
    kernels.norm(rows, floats(bias), static_cast<float>(epsilon), floats(result.output), begin,
                 end);
  });
  return result;
}

NormGradients norm_backward(const Kernels& kernels, NormKind kind, const at::Tensor& gradient,
                            const at::Tensor& x, const at::Tensor& weight,
                            const at::Tensor& statistics, const at::Tensor& addend) {
  const NormRows rows = norm_rows(kind, x, weight, statistics);
  NormGradients result{empty_floats(x.sizes()), empty_floats({rows.width}),
                       rows.centered ? empty_floats({rows.width}) : at::Tensor()};
  parallel_for(rows.rows, rows.width, [&](int64_t begin, int64_t end) {
    kernels.norm_input_gradient(rows, floats(gradient), floats(addend), floats(result.input), begin,
                                end);
  });
  // Threads take columns, not rows, so that each sum keeps one order.
  constexpr int64_t unit = 64;
  parallel_for((rows.width + unit - 1) / unit, rows.rows * unit, [&](int64_t begin, int64_t end) {
    kernels.norm_parameter_gradients(rows, floats(gradient), floats(result.weight),
                                     floats(result.bias), begin * unit,
                                     std::min(end * unit, rows.width));
  });
  return result;
}

void rotate(const Kernels& kernels, const at::Tensor& x, const at::Tensor& cos,
            const at::Tensor& sin, bool inverse) {
  const int64_t heads = x.size(1);
  const int64_t half = x.size(2) / 2;
  const int64_t token_stride = x.stride(0);
  const Rows first{floats(x), x.stride(1)};
  const float* cosines = floats(cos);
  const float* sines = floats(sin);
  each_row(x.size(0), 2 * half * heads, [&](int64_t token) {
    kernels.rotate({first.data + token * token_stride, first.stride}, heads, half,
                   cosines + token * half, sines + token * half, inverse ? -1 : 1);
  });
}

at::Tensor activate(const Kernels& kernels, Activation function, bool gated, const at::Tensor& x) {
  const int64_t stride = x.size(1);
  const int64_t width = gated ? stride / 2 : stride;
  at::Tensor result = empty_floats({x.size(0), width});
  const float* in = floats(x);
  float* out = floats(result);
  each_row(x.size(0), stride, [&](int64_t row) {
    const float* left = in + row * stride;
    kernels.activate(function, left, gated ? left + width : nullptr, out + row * width, width);
  });
  return result;
}

at::Tensor activate_backward(const Kernels& kernels, Activation function, bool gated,
                             const at::Tensor& gradient, const at::Tensor& x) {
  const int64_t stride = x.size(1);
  const int64_t width = gradient.size(1);
  at::Tensor result = empty_floats(x.sizes());
  const float* arrived = floats(gradient);
  const float* in = floats(x);
  float* out = floats(result);
  each_row(x.size(0), stride, [&](int64_t row) {
    const float* left = in + row * stride;
    float* of_left = out + row * stride;
    kernels.activate_backward(function, arrived + row * width, left, gated ? left + width : nullptr,
                              of_left, of_left + width, width);
  });
  return result;
}

at::Tensor cross_entropy(const Kernels& kernels, const at::Tensor& logits,
                         const at::Tensor& targets, double scale) {
  const int64_t vocabulary = logits.size(1);
  const std::span<const int64_t> ids(targets.const_data_ptr<int64_t>(), targets.numel());
  for (const int64_t id : ids) {
    TORCH_CHECK(id >= 0 && id < vocabulary, "target ", id, " is outside a vocabulary of ",
                vocabulary);
  }
  std::vector<double> losses(ids.size());
  float* rows = floats(logits);
  each_row(logits.size(0), vocabulary, [&](int64_t row) {
    losses[row] = kernels.cross_entropy(rows + row * vocabulary, vocabulary, ids[row],
                                        static_cast<float>(scale));
  });
  return double_scalar(std::accumulate(losses.begin(), losses.end(), 0.0));
}

at::Tensor log_sum_exp(const Kernels& kernels, const at::Tensor& logits) {
  const int64_t columns = logits.size(1);
  at::Tensor sums = logits.new_empty({logits.size(0)}, at::kDouble);
  each_row(logits.size(0), columns,
           [&, rows = floats(logits), out = sums.data_ptr<double>()](int64_t row) {
             out[row] = kernels.log_sum_exp(rows + row * columns, columns);
           });
  return sums;
}

void exponentiate(const Kernels& kernels, const at::Tensor& logits, const at::Tensor& shifts,
                  double scale) {
  const int64_t columns = logits.size(1);
  each_row(logits.size(0), columns,
           [&, rows = floats(logits), by_row = shifts.const_data_ptr<double>()](int64_t row) {
             kernels.exponentiate(rows + row * columns, columns, by_row[row], scale);
           });
}

at::Tensor dropout(const Kernels& kernels, const at::Tensor& x, std::span<const int64_t> lengths,
                   const Dropout& dropout) {
  const int64_t width = x.size(1);
  at::Tensor result = empty_floats(x.sizes());
  const float* in = floats(x);
  float* out = floats(result);
  int64_t start = 0;
  for (size_t sequence = 0; sequence < lengths.size(); start += lengths[sequence++]) {
    const DropoutMask mask = dropout_mask(dropout.keys[sequence], dropout.probability);
    each_row(lengths[sequence], width, [&](int64_t row) {
      const int64_t at = (start + row) * width;
      kernels.dropout(in + at, out + at, width, mask, row);
    });
  }
  return result;
}

}  // namespace actorpp::ops::cpu
