#include <algorithm>

#include "ops/cpu/support.hpp"
#include "ops/cpu/tuned.hpp"
#include "ops/sequences.hpp"

namespace actorpp::ops::cpu {
namespace {

/// The stride of a dimension of size 1 is arbitrary; the kernels want one stride to be 1.
Matrix matrix_of(const at::Tensor& x) {
  return {floats(x), x.size(0) == 1 ? 1 : x.stride(0), x.size(1) == 1 ? 1 : x.stride(1)};
}

Product part_of(Product product, bool of_columns, int64_t begin, int64_t end) {
  const int64_t row = of_columns ? 0 : begin;
  const int64_t column = of_columns ? begin : 0;
  int64_t& extent = of_columns ? product.columns : product.rows;
  extent = std::min(extent, end) - begin;
  product.a.data += row * product.a.row_stride;
  product.b.data += column * product.b.column_stride;
  product.out.data += row * product.out.stride + column;
  if (product.addend.data != nullptr) product.addend.data += row * product.addend.stride + column;
  return product;
}

/// One head's rows of [tokens, heads, width], from a token on.
template <class AnyRows>
AnyRows head_rows(const at::Tensor& x, int64_t token, int64_t head) {
  return {floats(x) + token * x.stride(0) + head * x.stride(1), x.stride(0)};
}

float* bias_center(const at::Tensor& bias, int64_t head) {
  return bias.defined() ? floats(bias) + head * bias.stride(0) + bias.size(1) / 2 : nullptr;
}

AttentionHead head_of(const AttentionOperands& operands, const Attended& attended,
                      const AttentionShape& shape, const Sequence& sequence, int64_t head) {
  const int64_t heads = operands.query.size(1);
  const int64_t width = operands.query.size(2);
  const int64_t key_head = head / (heads / operands.key.size(1));
  return {.query = head_rows<ConstRows>(operands.query, sequence.first_query, head),
          .key = head_rows<ConstRows>(operands.key, sequence.first_key, key_head),
          .value = head_rows<ConstRows>(operands.value, sequence.first_key, key_head),
          .output = {floats(attended.output) + (sequence.first_query * heads + head) * width,
                     heads * width},
          .statistics =
              floats(attended.statistics) + head * operands.query.size(0) + sequence.first_query,
          .bias = bias_center(operands.bias, head),
          .queries = sequence.queries,
          .keys = sequence.keys,
          .width = width,
          .causal = shape.causal,
          .scale = static_cast<float>(shape.scale),
          .dropout = dropout_mask(sequence.dropout_key, shape.dropout.probability),
          .first_dropout_row = head * sequence.whole_queries,
          .window = shape.window};
}

/// Of one head of an average sequence.
int64_t head_cost(const AttentionOperands& operands, int64_t sequences) {
  const int64_t parts = std::max<int64_t>(sequences, 1);
  return operands.query.size(0) / parts * (operands.key.size(0) / parts) * operands.query.size(2) /
         multiply_adds_an_element;
}

void clear(Rows rows, int64_t count, int64_t width) {
  for (int64_t row = 0; row < count; ++row) std::fill_n(rows.data + row * rows.stride, width, 0.0F);
}

/// The heads that share a key head add to one gradient, so one thread takes them in order.
void group_backward(const Kernels& kernels, const at::Tensor& gradient,
                    const AttentionOperands& operands, const Attended& attended,
                    const AttentionShape& shape, const AttentionOperands& gradients,
                    const Sequence& sequence, int64_t key_head) {
  const int64_t width = operands.query.size(2);
  const int64_t group = operands.query.size(1) / operands.key.size(1);
  HeadGradients of{.key = head_rows<Rows>(gradients.key, sequence.first_key, key_head),
                   .value = head_rows<Rows>(gradients.value, sequence.first_key, key_head)};
  clear(of.key, sequence.keys, width);
  clear(of.value, sequence.keys, width);
  for (int64_t index = key_head * group; index < (key_head + 1) * group; ++index) {
    of.query = head_rows<Rows>(gradients.query, sequence.first_query, index);
    if (sequence.queries == 0 || sequence.keys == 0) {
      clear(of.query, sequence.queries, width);
      continue;
    }
    const AttentionHead head = head_of(operands, attended, shape, sequence, index);
    of.output = {floats(gradient) + (head.output.data - floats(attended.output)),
                 head.output.stride};
    of.bias = bias_center(gradients.bias, index);
    kernels.attention_backward(head, of, scratch(kernels.attention_scratch_floats(head)));
  }
}

}  // namespace

void matmul_into(const Kernels& kernels, const at::Tensor& out, const at::Tensor& a,
                 const at::Tensor& b, const at::Tensor& addend) {
  const bool addend_by_row = addend.defined() && addend.dim() == 2 && addend.size(0) > 1;
  const Product product{.out = {floats(out), out.stride(0)},
                        .a = matrix_of(a),
                        .b = matrix_of(b),
                        .addend = {floats(addend), addend_by_row ? addend.stride(0) : 0},
                        .rows = a.size(0),
                        .columns = b.size(1),
                        .depth = a.size(1)};
  if (product.rows == 0 || product.columns == 0) return;
  const bool as_dots = product.depth == 0 || (product.rows <= 4 && product.a.column_stride == 1 &&
                                              product.b.row_stride == 1);

  // Threads split the longer side, so that the operand which each one repacks is the smaller.
  constexpr int64_t unit = 64;
  const bool by_columns = product.columns >= product.rows;
  const int64_t units = (std::max(product.rows, product.columns) + unit - 1) / unit;
  const int64_t unit_cost =
      unit * product.depth *
      std::max<int64_t>(std::min(product.rows, product.columns) / multiply_adds_an_element, 1);
  parallel_for(units, unit_cost, [&](int64_t begin, int64_t end) {
    const Product part = part_of(product, by_columns, begin * unit, end * unit);
    if (as_dots) return kernels.dot_products(part);
    kernels.multiply(part, scratch(kernels.multiply_scratch_floats));
  });
}

Attended attention(const Kernels& kernels, const AttentionOperands& operands,
                   const AttentionShape& shape) {
  const int64_t tokens = operands.query.size(0);
  const int64_t heads = operands.query.size(1);
  Attended attended{empty_floats({tokens, heads * operands.query.size(2)}),
                    empty_floats({heads, tokens})};
  const std::vector<Sequence> sequences = sequences_of(shape);
  const int64_t count = std::ssize(sequences);
  parallel_for(heads * count, head_cost(operands, count), [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const AttentionHead head =
          head_of(operands, attended, shape, sequences[task % count], task / count);
      if (head.queries > 0 && head.keys > 0) {
        kernels.attention(head, scratch(kernels.attention_scratch_floats(head)));
      } else {
        clear(head.output, head.queries, head.width);
        std::fill_n(head.statistics, head.queries, 0.0F);
      }
    }
  });
  return attended;
}

void attention_backward(const Kernels& kernels, const at::Tensor& gradient,
                        const AttentionOperands& operands, const Attended& attended,
                        const AttentionShape& shape, const AttentionOperands& gradients) {
  const std::vector<Sequence> sequences = sequences_of(shape);
  const int64_t count = std::ssize(sequences);
  if (gradients.bias.defined()) gradients.bias.zero_();
  if (count == 0) return;
  // All sequences add to a head's bias, so then one thread takes them in order.
  const int64_t together = gradients.bias.defined() ? count : 1;
  parallel_for(operands.key.size(1) * count / together, 3 * together * head_cost(operands, count),
               [&](int64_t begin, int64_t end) {
                 for (int64_t task = begin * together; task < end * together; ++task) {
                   group_backward(kernels, gradient, operands, attended, shape, gradients,
                                  sequences[task % count], task / count);
                 }
               });
}

}  // namespace actorpp::ops::cpu
