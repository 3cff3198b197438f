#pragma once

#include <string>
#include <vector>

#include "ops/reference/reference.hpp"

namespace actorpp::ops::cuda {

/// The operations that a GPU may run as our fused kernels. The defaults are LibTorch's operators.
struct KernelTable {
  decltype(&reference::matmul_into) matmul_into = reference::matmul_into;
  decltype(&reference::add_norm) add_norm = reference::add_norm;
  decltype(&reference::norm_backward) norm_backward = reference::norm_backward;
  decltype(&reference::add_rows) add_rows = reference::add_rows;
  decltype(&reference::rotate) rotate = reference::rotate;
  decltype(&reference::copy_gradients) copy_gradients = reference::copy_gradients;
  decltype(&reference::activate) activate = reference::activate;
  decltype(&reference::activate_backward) activate_backward = reference::activate_backward;
  decltype(&reference::dropout) dropout = reference::dropout;
  decltype(&reference::cross_entropy) cross_entropy = reference::cross_entropy;
  decltype(&reference::log_sum_exp) log_sum_exp = reference::log_sum_exp;
  decltype(&reference::exponentiate) exponentiate = reference::exponentiate;
  /// For a bias or dropout, and where LibTorch has no fused attention.
  decltype(&reference::attention) attention = reference::attention;
  decltype(&reference::attention_backward) attention_backward = reference::attention_backward;
  decltype(&reference::grouped_matmul) grouped_matmul = reference::grouped_matmul;
  decltype(&reference::add_grouped_products) add_grouped_products = reference::add_grouped_products;
  decltype(&reference::mix_rows) mix_rows = reference::mix_rows;
  decltype(&reference::mix_rows_backward) mix_rows_backward = reference::mix_rows_backward;
  decltype(&reference::maxima) maxima = reference::maxima;
  decltype(&reference::cast_to_fp8) cast_to_fp8 = reference::cast_to_fp8;
  decltype(&reference::scaled_product_into) scaled_product_into = reference::scaled_product_into;
  decltype(&reference::cast_blocks_to_fp8) cast_blocks_to_fp8 = reference::cast_blocks_to_fp8;
  decltype(&reference::block_product_into) block_product_into = reference::block_product_into;
  decltype(&reference::dequantize_nf4) dequantize_nf4 = reference::dequantize_nf4;
  decltype(&reference::adamw) adamw = reference::adamw;
  decltype(&reference::sum_of_squares) sum_of_squares = reference::sum_of_squares;
  bool has_cudnn_attention = false;
};

struct CheckedKernels {
  KernelTable table;
  std::vector<std::string> notices;  // of the kernels that are not used, and why
};

/// For operands in fp32, bf16 or fp16. The first call for a GPU and a type checks each kernel, and
/// waits for the results. Throws InputError for a bad ACTORPP_FUSED_KERNELS.
const CheckedKernels& checked_kernels(at::Device gpu, at::ScalarType type);

/// The defaults, unless x is on a GPU and not empty, and the type is fp32, bf16 or fp16.
const KernelTable& kernels_for(const at::Tensor& x, at::ScalarType type);
inline const KernelTable& kernels_for(const at::Tensor& x) {
  return kernels_for(x, x.scalar_type());
}

}  // namespace actorpp::ops::cuda
