#include "nn/components/attention_core.hpp"

#include <ATen/ops/cat.h>

#include <array>

#include "base/value_names.hpp"
#include "dsl/parallel.hpp"
#include "nn/components/sinks.hpp"
#include "nn/parallel/context_attention.hpp"

namespace actorpp::nn {
namespace {

at::Tensor uninitialized_like(const at::Tensor& tensor) { return tensor.new_empty(tensor.sizes()); }

}  // namespace

at::Tensor append_to_cache(at::Tensor& buffer, int64_t position, const at::Tensor& rows,
                           int64_t window) {
  if (window > 0) {
    at::Tensor seen = position > 0 ? at::cat({buffer, rows}) : rows;
    buffer = seen.slice(0, std::max<int64_t>(0, seen.size(0) - window + 1)).clone();
    return seen;
  }
  // The buffer doubles when full, so a token costs one row's copy on average.
  const int64_t total = position + rows.size(0);
  if (!buffer.defined() || buffer.size(0) < total) {
    at::Tensor larger = rows.new_empty({std::max(total, 2 * position), rows.size(1)});
    if (position > 0) larger.narrow(0, 0, position).copy_(buffer.narrow(0, 0, position));
    buffer = std::move(larger);
  }
  buffer.narrow(0, position, rows.size(0)).copy_(rows);
  return buffer.narrow(0, 0, total);
}

at::Tensor AttentionCore::heads_in(const at::Tensor& rows, int64_t first, int64_t count) const {
  return rows.as_strided({rows.size(0), count, width}, {rows.stride(0), width, 1},
                         rows.storage_offset() + first * width);
}

ops::AttentionOperands AttentionCore::operands(const at::Tensor& queries,
                                               const at::Tensor& keys_values,
                                               const at::Tensor& bias) const {
  const int64_t first_key = keys_values.size(1) / width - 2 * key_heads;
  return {heads_in(queries, 0, heads.count), heads_in(keys_values, first_key, key_heads),
          heads_in(keys_values, first_key + key_heads, key_heads), bias};
}

ops::AttentionShape AttentionCore::shape_of(Pass& pass, Rows queries, Rows keys) const {
  ops::AttentionShape shape{lengths_of(queries), lengths_of(keys), causal, scale,
                            pass.dropout(dropout, queries)};
  // More kernels serve a window that hides nothing as none.
  if (reach_of(keys) > window) shape.window = window;
  return from_head(std::move(shape), heads.first);
}

std::vector<Segment> AttentionCore::locate(Pass& pass, Rows rows) const {
  if (!rotary) return {};
  const std::span<const int64_t> lengths = pass.integers(value_names::lengths);
  if (pass.cache() == nullptr) return rotary->locate(rows, lengths);
  return rotary->locate(rows, std::array{pass.cache()->position + lengths.front()});
}

void AttentionCore::rotate(Pass& pass, const Variable& x, int64_t count) const {
  if (rotary) (*rotary)(heads_in(x.value, 0, count), locate(pass, x.rows), /*inverse=*/false);
}

void AttentionCore::rotate_back(const at::Tensor& fused, Rows located) const {
  if (rotary) (*rotary)(heads_in(fused, 0, heads.count + key_heads), located, /*inverse=*/true);
}

void AttentionCore::learn_sinks(Tape& tape, const at::Tensor& gradient) const {
  tape.defer([sum = sinks.gradient, gradient] { sum.add_(gradient); });
}

Variable AttentionCore::to_itself(Pass& pass, const Variable& fused, const Variable& bias) const {
  rotate(pass, fused, heads.count + key_heads);
  return pass.context_group() != nullptr ? attend_over_context(pass, fused)
                                         : attend(pass, fused, fused, bias);
}

Variable AttentionCore::attend_over_context(Pass& pass, const Variable& fused) const {
  const std::vector<Segment> samples = whole_samples(pass.integers(value_names::lengths));
  const bool in_ring =
      dsl::context_mode(pass.context().sequence_mode) == Topology::SequenceMode::RingAttention;
  ContextAttended attended = (in_ring ? attend_in_ring : attend_all_to_all)(
      *pass.context_group(), operands(fused.value, fused.value, {}),
      shape_of(pass, samples, samples), sinks.value);
  Variable result{attended.output, fused.rows};
  if (!fused.requires_grad()) return result;
  pass.tape().record(result, [this, backward = std::move(attended.backward),
                              located = locate(pass, fused.rows), columns = fused.value.size(1),
                              slot = fused.slot](Tape& tape, const at::Tensor& gradient) {
    const at::Tensor of_fused = gradient.new_empty({gradient.size(0), columns});
    const at::Tensor of_sinks = backward(gradient, operands(of_fused, of_fused, {}));
    if (sinks.gradient.defined()) learn_sinks(tape, of_sinks);
    rotate_back(of_fused, located);
    tape.accumulate(slot, of_fused);
  });
  return result;
}

Variable AttentionCore::attend(Pass& pass, const Variable& queries, const Variable& keys_values,
                               const Variable& bias) const {
  ops::AttentionShape shape = shape_of(pass, queries.rows, keys_values.rows);
  ops::AttentionOperands given = operands(queries.value, keys_values.value, bias.value);
  ops::Attended attended = with_sinks(ops::attention(given, shape), sinks.value);
  Variable result{attended.output, queries.rows};
  if (!queries.requires_grad() && !keys_values.requires_grad() && !bias.requires_grad()) {
    return result;
  }
  pass.tape().record(result, [this, shape = std::move(shape), given = std::move(given),
                              attended = std::move(attended), located = locate(pass, queries.rows),
                              query_rows = queries.value, key_rows = keys_values.value,
                              query_slot = queries.slot, key_slot = keys_values.slot,
                              bias_slot = bias.slot](Tape& tape, const at::Tensor& gradient) {
    const bool fused = query_rows.is_same(key_rows);
    const at::Tensor of_queries = uninitialized_like(query_rows);
    const at::Tensor of_keys = fused ? of_queries : uninitialized_like(key_rows);
    const at::Tensor of_bias = bias_slot == no_slot ? at::Tensor() : uninitialized_like(given.bias);
    const ops::AttentionOperands into = operands(of_queries, of_keys, of_bias);
    if (rotary && rotary->width() == width && gradient.size(0) > 0) {
      const auto [cos, sin] = rotary->angles(located, gradient);
      ops::rotary_attention_backward(gradient, given, attended, shape, into, cos, sin);
    } else {
      ops::attention_backward(gradient, given, attended, shape, into);
      rotate_back(of_queries, located);
    }
    if (sinks.gradient.defined())
      learn_sinks(tape, sinks_gradient(gradient, attended, sinks.value));
    if (!fused) tape.accumulate(key_slot, of_keys);
    tape.accumulate(query_slot, of_queries);
    tape.accumulate(bias_slot, of_bias);
  });
  return result;
}

}  // namespace actorpp::nn
