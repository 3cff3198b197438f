#pragma once

#include <ATen/core/Tensor.h>

#include <span>

// The operations of Gated DeltaNet, under the rules of ops.hpp. `lengths` are the sequences'.
namespace actorpp::ops {

/// SiLU of each channel's convolution over its own past. x: [tokens, channels], with any stride
/// between rows; weight: [channels, taps], whose last tap meets the token itself.
at::Tensor causal_convolution(const at::Tensor& x, const at::Tensor& weight,
                              std::span<const int64_t> lengths);
struct ConvolutionGradients {
  at::Tensor input;
  at::Tensor weight;
};
ConvolutionGradients causal_convolution_backward(const at::Tensor& gradient, const at::Tensor& x,
                                                 const at::Tensor& weight,
                                                 std::span<const int64_t> lengths);

inline constexpr double delta_norm_epsilon = 1e-6;

/// Heads lie side by side within a row, and rows may have any stride.
struct DeltaOperands {
  at::Tensor query;  // [tokens, key heads, key width]
  at::Tensor key;
  at::Tensor value;      // [tokens, value heads, value width]; key heads divide value heads
  at::Tensor log_decay;  // [tokens, value heads], in fp32, and at most 0
  at::Tensor beta;       // likewise, from 0 to 1
};

/// With keys of length 1 and queries of length 1 / sqrt(key width), each token decays its head's
/// state S, adds beta * k (v - S.T k).T to it, and returns S.T q. The result is [tokens, value
/// heads * value width]. For one sequence, `state` may hold S in fp32 before the call and after.
at::Tensor gated_delta_rule(const DeltaOperands& operands, std::span<const int64_t> lengths,
                            const at::Tensor& state);
/// Overwrites `gradients`, which are shaped like the operands and may be views of a fused buffer.
void gated_delta_rule_backward(const at::Tensor& gradient, const DeltaOperands& operands,
                               std::span<const int64_t> lengths, const DeltaOperands& gradients);

}  // namespace actorpp::ops
