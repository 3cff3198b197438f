#pragma once

#include "ops/experts.hpp"
#include "ops/fp8.hpp"
#include "ops/linear_attention.hpp"
#include "ops/nf4.hpp"
#include "ops/ops.hpp"
#include "ops/softmax.hpp"

// ops.hpp in plain ATen, for any device and any floating type.
namespace actorpp::ops::reference {

/// The type for sums and statistics over `x`.
inline at::ScalarType wide_type(const at::Tensor& x) {
  return at::promoteTypes(x.scalar_type(), at::kFloat);
}

/// [rows, columns] for the int64 `rows`: 0 where an element is dropped, else 1 / (1 - probability).
at::Tensor dropout_factors(const at::Tensor& rows, int64_t columns, uint64_t key,
                           double probability, at::ScalarType type);

decltype(ops::matmul_into) matmul_into;
/// The statistics are [tokens, 2]: the mean that was subtracted, and the factor applied after.
decltype(ops::norm) norm;
/// `residual` may be undefined.
decltype(ops::add_norm) add_norm;
decltype(ops::norm_backward) norm_backward;
decltype(ops::add_rows) add_rows;
decltype(ops::rotate) rotate;
decltype(ops::activate) activate;
decltype(ops::activate_backward) activate_backward;
decltype(ops::cross_entropy) cross_entropy;
decltype(ops::log_sum_exp) log_sum_exp;
decltype(ops::exponentiate) exponentiate;
decltype(ops::fill_normal) fill_normal;
decltype(ops::fill_uniform) fill_uniform;
decltype(ops::dropout) dropout;
decltype(ops::attention) attention;
decltype(ops::attention_backward) attention_backward;
/// Copies the gradients of queries, keys and values. If there are angles, it rotates the first two
/// back.
void copy_gradients(const AttentionOperands& from, const AttentionOperands& to,
                    const at::Tensor& cos, const at::Tensor& sin);
decltype(ops::maxima) maxima;
decltype(ops::cast_to_fp8) cast_to_fp8;
decltype(ops::scaled_product_into) scaled_product_into;
/// These two are for blocks, and those above for a single scale.
decltype(ops::cast_to_fp8) cast_blocks_to_fp8;
void block_product_into(const at::Tensor& out, const Scaled& a, const Scaled& b,
                        const at::Tensor& addend);
/// out = product + addend, without the padding of `product`, which is in fp32 and is overwritten.
void store_product(const at::Tensor& out, const at::Tensor& product, const at::Tensor& addend);
decltype(ops::dequantize_nf4) dequantize_nf4;
decltype(ops::adamw) adamw;
decltype(ops::sgd) sgd;
decltype(ops::sum_of_squares) sum_of_squares;

decltype(ops::grouped_matmul) grouped_matmul;
decltype(ops::add_grouped_products) add_grouped_products;
decltype(ops::mix_rows) mix_rows;
decltype(ops::mix_rows_backward) mix_rows_backward;
decltype(ops::causal_convolution) causal_convolution;
decltype(ops::causal_convolution_backward) causal_convolution_backward;
decltype(ops::gated_delta_rule) gated_delta_rule;
decltype(ops::gated_delta_rule_backward) gated_delta_rule_backward;

}  // namespace actorpp::ops::reference
