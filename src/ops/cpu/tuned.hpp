#pragma once

#include <span>

#include "ops/cpu/kernels.hpp"
#include "ops/experts.hpp"
#include "ops/linear_attention.hpp"
#include "ops/ops.hpp"
#include "ops/softmax.hpp"

// ops.hpp for fp32 on the CPU, on any of its instruction sets. Shapes have been checked, and
// tensors are contiguous unless ops.hpp allows strides. The thread count never changes a bit of a
// result.
namespace actorpp::ops::cpu {

/// The kernels that this CPU can run, fastest first.
std::span<const Kernels* const> supported_kernels();

/// The fastest of them.
inline const Kernels& kernels() { return *supported_kernels().front(); }

template <class Operation>
struct Tuned;
/// An operation's signature, with the instruction set's kernels as a first argument.
template <class Result, class... Operands>
struct Tuned<Result(Operands...)> {
  using Type = Result(const Kernels&, Operands...);
};

Tuned<decltype(ops::matmul_into)>::Type matmul_into;
Tuned<decltype(ops::norm)>::Type norm;
Tuned<decltype(ops::norm_backward)>::Type norm_backward;
Tuned<decltype(ops::rotate)>::Type rotate;
Tuned<decltype(ops::activate)>::Type activate;
Tuned<decltype(ops::activate_backward)>::Type activate_backward;
Tuned<decltype(ops::cross_entropy)>::Type cross_entropy;
Tuned<decltype(ops::log_sum_exp)>::Type log_sum_exp;
Tuned<decltype(ops::exponentiate)>::Type exponentiate;
Tuned<decltype(ops::fill_normal)>::Type fill_normal;
Tuned<decltype(ops::fill_uniform)>::Type fill_uniform;
Tuned<decltype(ops::dropout)>::Type dropout;
Tuned<decltype(ops::attention)>::Type attention;
Tuned<decltype(ops::attention_backward)>::Type attention_backward;
Tuned<decltype(ops::causal_convolution)>::Type causal_convolution;
Tuned<decltype(ops::causal_convolution_backward)>::Type causal_convolution_backward;
Tuned<decltype(ops::gated_delta_rule)>::Type gated_delta_rule;
Tuned<decltype(ops::gated_delta_rule_backward)>::Type gated_delta_rule_backward;
Tuned<decltype(ops::adamw)>::Type adamw;
Tuned<decltype(ops::sgd)>::Type sgd;
Tuned<decltype(ops::sum_of_squares)>::Type sum_of_squares;

// These take bf16 and fp16 too, and the products are those of gemm.hpp.
decltype(ops::grouped_matmul) grouped_matmul;
decltype(ops::add_grouped_products) add_grouped_products;
Tuned<decltype(ops::mix_rows)>::Type mix_rows;
Tuned<decltype(ops::mix_rows_backward)>::Type mix_rows_backward;

}  // namespace actorpp::ops::cpu
