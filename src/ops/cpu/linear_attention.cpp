#include <numeric>

#include "ops/cpu/support.hpp"
#include "ops/cpu/tuned.hpp"

namespace actorpp::ops::cpu {
namespace {

constexpr int64_t channels_a_task = 128;

std::vector<int64_t> first_rows(std::span<const int64_t> lengths) {
  std::vector<int64_t> firsts(lengths.size());
  std::exclusive_scan(lengths.begin(), lengths.end(), firsts.begin(), int64_t{0});
  return firsts;
}

/// From a row on, and from a place in the second dimension.
template <class AnyRows = Rows>
AnyRows rows_from(const at::Tensor& x, int64_t row, int64_t place) {
  return {floats(x) + row * x.stride(0) + place * x.stride(1), x.stride(0)};
}

/// Calls visit(convolution, first row, first channel). One thread takes a run of channels through
/// all sequences in order, since they add to one gradient.
template <class Visit>
void each_convolution(const at::Tensor& x, const at::Tensor& taps, std::span<const int64_t> lengths,
                      const Visit& visit) {
  const int64_t channels = x.size(1);
  parallel_for(
      (channels + channels_a_task - 1) / channels_a_task, channels_a_task * x.size(0),
      [&](int64_t begin, int64_t end) {
        const int64_t channel = begin * channels_a_task;
        const int64_t count = std::min(channels, end * channels_a_task) - channel;
        for (int64_t row = 0; const int64_t length : lengths) {
          visit(Convolution{rows_from<ConstRows>(x, row, channel),
                            rows_from<ConstRows>(taps, 0, channel), length, count, taps.size(0)},
                row, channel);
          row += length;
        }
      });
}

DeltaHeads delta_heads(const DeltaOperands& x, int64_t row, int64_t key_head) {
  const int64_t head = key_head * (x.value.size(1) / x.key.size(1));
  return {rows_from(x.query, row, key_head), rows_from(x.key, row, key_head),
          rows_from(x.value, row, head), rows_from(x.log_decay, row, head),
          rows_from(x.beta, row, head)};
}

/// Calls visit(shape, first row, key head) for each sequence and key head.
template <class Visit>
void each_key_head(const DeltaOperands& x, std::span<const int64_t> lengths, const Visit& visit) {
  const std::vector<int64_t> firsts = first_rows(lengths);
  const int64_t sequences = std::ssize(lengths);
  const int64_t tasks = sequences * x.key.size(1);
  parallel_for(tasks, x.value.numel() * x.key.size(2) / tasks, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      visit(DeltaShape{lengths[task % sequences], x.key.size(2), x.value.size(2),
                       x.value.size(1) / x.key.size(1)},
            firsts[task % sequences], task / sequences);
    }
  });
}

}  // namespace

at::Tensor causal_convolution(const Kernels& kernels, const at::Tensor& x, const at::Tensor& weight,
                              std::span<const int64_t> lengths) {
  at::Tensor out = empty_floats(x.sizes());
  each_convolution(x, weight.t().contiguous(), lengths,
                   [&](const Convolution& part, int64_t row, int64_t channel) {
                     kernels.convolve(part, rows_from(out, row, channel));
                   });
  return out;
}

ConvolutionGradients causal_convolution_backward(const Kernels& kernels, const at::Tensor& gradient,
                                                 const at::Tensor& x, const at::Tensor& weight,
                                                 std::span<const int64_t> lengths) {
  const at::Tensor taps = weight.t().contiguous();
  const at::Tensor of_x = empty_floats(x.sizes());
  const at::Tensor of_taps = empty_floats(taps.sizes()).zero_();
  each_convolution(x, taps, lengths, [&](const Convolution& part, int64_t row, int64_t channel) {
    kernels.convolve_backward(part, rows_from<ConstRows>(gradient, row, channel),
                              rows_from(of_x, row, channel), rows_from(of_taps, 0, channel));
  });
  return {of_x, of_taps.t()};
}

at::Tensor gated_delta_rule(const Kernels& kernels, const DeltaOperands& operands,
                            std::span<const int64_t> lengths, const at::Tensor& state) {
  const at::Tensor& value = operands.value;
  at::Tensor out = empty_floats({value.size(0), value.size(1) * value.size(2)});
  each_key_head(operands, lengths, [&](const DeltaShape& shape, int64_t row, int64_t key_head) {
    const int64_t column = key_head * shape.value_heads * shape.value_width;
    kernels.gated_delta(shape, delta_heads(operands, row, key_head), rows_from(out, row, column),
                        state.defined() ? floats(state) + column * shape.key_width : nullptr,
                        scratch(kernels.delta_scratch_floats(shape)));
  });
  return out;
}

void gated_delta_rule_backward(const Kernels& kernels, const at::Tensor& gradient,
                               const DeltaOperands& operands, std::span<const int64_t> lengths,
                               const DeltaOperands& gradients) {
  each_key_head(operands, lengths, [&](const DeltaShape& shape, int64_t row, int64_t key_head) {
    const int64_t column = key_head * shape.value_heads * shape.value_width;
    kernels.gated_delta_backward(
        shape, delta_heads(operands, row, key_head), rows_from<ConstRows>(gradient, row, column),
        delta_heads(gradients, row, key_head), scratch(kernels.delta_scratch_floats(shape)));
  });
}

}  // namespace actorpp::ops::cpu
