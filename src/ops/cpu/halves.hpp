#pragma once

#include <ATen/core/Tensor.h>

#include "ops/cpu/kernels.hpp"

// Conversions on the CPU between fp32 and the two 16-bit types, bf16 and fp16.
namespace actorpp::ops::cpu::halves {

inline bool takes(const at::Tensor& x) {
  return (x.scalar_type() == at::kBFloat16 || x.scalar_type() == at::kHalf) && x.is_cpu();
}

/// In fp32. Any other tensor than a 16-bit one comes back as it is.
at::Tensor widened(const Kernels& kernels, const at::Tensor& x);
/// What is too large for the type becomes infinite.
void round_into(const Kernels& kernels, const at::Tensor& out, const at::Tensor& x);

at::Tensor empty(at::IntArrayRef sizes, at::ScalarType type);

}  // namespace actorpp::ops::cpu::halves
