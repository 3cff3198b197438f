#include "nn/functions.hpp"

#include <ATen/ops/cat.h>
#include <ATen/ops/sigmoid_backward.h>
#include <ATen/ops/tanh_backward.h>

#include <algorithm>
#include <memory>
#include <utility>
#include <vector>

#include "device/device.hpp"
#include "nn/components/row_blocks.hpp"

namespace actorpp::nn {
namespace {

/// `map` of x, for a linear map whose backward is `adjoint`.
template <class Map, class Adjoint>
Variable linear_map(Pass& pass, const Variable& x, const Map& map, Adjoint adjoint) {
  return record_function(pass, x, map(x.value), std::move(adjoint));
}

template <class Map>
Variable self_adjoint(Pass& pass, const Variable& x, const Map& map) {
  return linear_map(pass, x, map, map);
}

auto gather_rows(const at::Tensor& index) {
  return [index](const at::Tensor& x) { return x.index_select(0, index); };
}

auto scatter_rows(const at::Tensor& index, int64_t count) {
  return [index, count](const at::Tensor& x) -> at::Tensor {
    return x.new_zeros({count, x.size(1)}).index_copy_(0, index, x);
  };
}

}  // namespace

Variable record_function(Pass& pass, const Variable& x, at::Tensor y,
                         std::function<at::Tensor(const at::Tensor&)> backward) {
  Variable result = x.with(std::move(y));
  if (!x.requires_grad()) return result;
  pass.tape().record(result, [slot = x.slot, backward = std::move(backward)](
                                 Tape& tape, const at::Tensor& gradient) {
    tape.accumulate(slot, backward(gradient));
  });
  return result;
}

Variable add(Pass& pass, const Variable& left, const Variable& right) {
  return record_sum(pass, left, right, left.value.add(right.value));
}

Variable record_sum(Pass& pass, const Variable& left, const Variable& right, at::Tensor sum) {
  Variable result = left.with(std::move(sum));
  if (!left.requires_grad() && !right.requires_grad()) return result;
  pass.tape().record(
      result, [first = left.slot, second = right.slot](Tape& tape, const at::Tensor& gradient) {
        tape.accumulate(first, gradient);
        tape.accumulate(second, gradient);
      });
  return result;
}

Variable require_gradient(Pass& pass, Variable x) {
  if (!x.requires_grad()) pass.tape().record(x, [](Tape&, const at::Tensor&) {});
  return x;
}

Variable scale(Pass& pass, const Variable& x, double factor) {
  if (factor == 1) return x;
  return self_adjoint(pass, x, [factor](const at::Tensor& value) { return value.mul(factor); });
}

Variable transpose(Pass& pass, const Variable& x) {
  return self_adjoint(pass, x, [](const at::Tensor& value) { return value.t().contiguous(); });
}

Variable reshape(Pass& pass, const Variable& x, int64_t width) {
  const auto to = [](int64_t columns) {
    return [columns](const at::Tensor& value) { return value.contiguous().view({-1, columns}); };
  };
  return linear_map(pass, x, to(width), to(x.value.size(1)));
}

Variable dropout(Pass& pass, const Variable& x, double probability) {
  ops::Dropout mask = pass.dropout(probability, x.rows, x.first_column);
  if (mask.probability == 0) return x;
  return self_adjoint(
      pass, x, [mask = std::move(mask), lengths = lengths_of(x.rows)](const at::Tensor& value) {
        return ops::dropout(value, lengths, mask);
      });
}

ops::Activation activation_of(Nonlinearity nonlinearity) {
  if (nonlinearity == Nonlinearity::Silu) return ops::Activation::Silu;
  if (nonlinearity == Nonlinearity::Relu) return ops::Activation::Relu;
  return nonlinearity == Nonlinearity::GeluTanh ? ops::Activation::GeluTanh
                                                : ops::Activation::GeluErf;
}

Variable activate(Pass& pass, const Variable& x, ops::Activation function, bool gated) {
  return record_function(pass, x, ops::activate(function, gated, x.value),
                         [function, gated, input = x.value](const at::Tensor& gradient) {
                           return ops::activate_backward(function, gated, gradient, input);
                         });
}

Variable sigmoid_gate(Pass& pass, const Variable& x, const Variable& gate) {
  const at::Tensor factor = gate.value.sigmoid();
  Variable result = x.with(x.value.mul(factor));
  if (!x.requires_grad() && !gate.requires_grad()) return result;
  pass.tape().record(result, [factor, input = x.value, slot = x.slot, gate_slot = gate.slot](
                                 Tape& tape, const at::Tensor& gradient) {
    tape.accumulate(slot, gradient.mul(factor));
    const at::Tensor of_factor = gradient.mul(input).sum_to_size(factor.sizes());
    tape.accumulate(gate_slot, at::sigmoid_backward(of_factor, factor));
  });
  return result;
}

Variable soft_cap(Pass& pass, const Variable& x, double cap) {
  if (cap == 0) return x;
  const at::Tensor unit = x.value.div(cap).tanh_();
  return record_function(pass, x, unit.mul(cap), [unit](const at::Tensor& gradient) {
    return at::tanh_backward(gradient, unit);
  });
}

Variable reorder(Pass& pass, const Variable& x, int dimension, std::span<const int64_t> order) {
  const at::Tensor index = index_tensor(order, x.value.device());
  return record_function(
      pass, x, x.value.index_select(dimension, index),
      [dimension, index](const at::Tensor& gradient) -> at::Tensor {
        return gradient.new_empty(gradient.sizes()).index_copy_(dimension, index, gradient);
      });
}

Variable select_rows(Pass& pass, const Variable& x, std::span<const int64_t> indices, Rows rows) {
  const int64_t count = x.value.size(0);
  if (std::ssize(indices) == count) return {x.value, rows, x.slot, x.first_column};
  const at::Tensor index = index_tensor(indices, x.value.device());
  Variable result = linear_map(pass, x, gather_rows(index), scatter_rows(index, count));
  result.rows = rows;
  return result;
}

Variable place_rows(Pass& pass, const Variable& x, std::span<const int64_t> indices,
                    int64_t count) {
  const at::Tensor index = index_tensor(indices, x.value.device());
  return linear_map(pass, x, scatter_rows(index, count), gather_rows(index));
}

Variable join(Pass& pass, const std::vector<Variable>& parts, int dimension) {
  std::vector<at::Tensor> values(parts.size());
  std::ranges::transform(parts, values.begin(), &Variable::value);
  Variable result = parts.front().with(at::cat(values, dimension));
  Range run;
  for (const Variable& part : parts) {
    run = {run.first + run.count, part.value.size(dimension)};
    if (!part.requires_grad()) continue;
    pass.tape().record(result,
                       [dimension, run, slot = part.slot](Tape& tape, const at::Tensor& gradient) {
                         tape.accumulate(slot, gradient.narrow(dimension, run.first, run.count));
                       });
  }
  return result;
}

std::vector<Variable> split_columns(Pass& pass, const Variable& x, at::IntArrayRef widths) {
  const auto gradients = std::make_shared<std::vector<at::Tensor>>(widths.size());
  std::vector<Variable> parts;
  for (const at::Tensor& columns : x.value.split_with_sizes(widths, 1)) {
    const size_t index = parts.size();
    Variable& part = parts.emplace_back(x.with(columns));
    if (!x.requires_grad()) continue;
    pass.tape().record(part, [gradients, index, slot = x.slot](Tape& tape, const at::Tensor& own) {
      (*gradients)[index] = own;
      if (index == 0) tape.accumulate(slot, at::cat(*gradients, 1));  // this step runs last
    });
  }
  return parts;
}

Variable look_up(Pass& pass, const Weight& table, std::span<const int64_t> ids,
                 std::optional<int64_t> padding_row) {
  at::Tensor index = index_tensor(ids, table.value.device());
  Variable result{table.value_blocks ? table.value.new_empty({std::ssize(ids), table.value.size(1)})
                                     : table.value.index_select(0, index)};
  if (table.value_blocks) copy_rows(result.value, table.value_blocks, ids);
  if (!pass.learns(table)) return result;

  if (table.gradient_blocks) {
    pass.tape().record(result, [&table, named = std::vector(ids.begin(), ids.end()), padding_row](
                                   Tape& tape, const at::Tensor& gradient) {
      tape.defer([&table, named, padding_row, gradient] {
        add_rows(table.gradient_blocks, named, gradient, padding_row);
      });
    });
    return result;
  }

  at::Tensor kept;
  if (padding_row && std::ranges::find(ids, *padding_row) != ids.end()) {
    // On the host, since a device would have to be asked how many there are.
    kept = upload(index_tensor(ids, at::kCPU).ne(*padding_row).nonzero().flatten(), index.device());
    index = index.index_select(0, kept);
  }
  pass.tape().record(
      result, [total = table.gradient, index, kept](Tape& tape, const at::Tensor& gradient) {
        tape.defer([total, index, kept, gradient] {
          const at::Tensor rows = kept.defined() ? gradient.index_select(0, kept) : gradient;
          total.index_add_(0, index, rows.to(total.scalar_type()));
        });
      });
  return result;
}

}  // namespace actorpp::nn
