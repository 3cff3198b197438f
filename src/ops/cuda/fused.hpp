#pragma once

#include "ops/reference/reference.hpp"

// The hosts' halves of our kernels, for the KernelTable. Shapes have been checked, the first
// operand is not empty, and nothing waits for the device.
namespace actorpp::ops::cuda::fused {

decltype(reference::matmul_into) matmul_into;
decltype(reference::add_norm) add_norm;
decltype(reference::norm_backward) norm_backward;
decltype(reference::add_rows) add_rows;
decltype(reference::rotate) rotate;
decltype(reference::copy_gradients) copy_gradients;
decltype(reference::activate) activate;
decltype(reference::activate_backward) activate_backward;
decltype(reference::dropout) dropout;
decltype(reference::cross_entropy) cross_entropy;
decltype(reference::log_sum_exp) log_sum_exp;
decltype(reference::exponentiate) exponentiate;
decltype(reference::attention) attention;
decltype(reference::attention_backward) attention_backward;
decltype(reference::grouped_matmul) grouped_matmul;
decltype(reference::add_grouped_products) add_grouped_products;
decltype(reference::mix_rows) mix_rows;
decltype(reference::mix_rows_backward) mix_rows_backward;
/// With CUTLASS, through LibTorch, for the operands that it takes, and else our own.
decltype(reference::grouped_matmul) cutlass_grouped_matmul;
decltype(reference::add_grouped_products) add_cutlass_grouped_products;
decltype(reference::maxima) maxima;
decltype(reference::cast_to_fp8) cast_to_fp8;
decltype(reference::scaled_product_into) scaled_product_into;
decltype(reference::cast_blocks_to_fp8) cast_blocks_to_fp8;
decltype(reference::block_product_into) block_product_into;
decltype(reference::dequantize_nf4) dequantize_nf4;
decltype(reference::adamw) adamw;
decltype(reference::sum_of_squares) sum_of_squares;

}  // namespace actorpp::ops::cuda::fused
