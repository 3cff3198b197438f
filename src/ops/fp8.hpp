#pragma once

#include <ATen/core/Tensor.h>

// Matrices in fp8, on any device. Nothing here reads a value on the host. `type` is
// at::kFloat8_e4m3fn or at::kFloat8_e5m2.
namespace actorpp::ops {

/// Stands for values * scale.
struct Scaled {
  at::Tensor values;  // [rows, columns]
  at::Tensor scale;   // fp32: one number, or [rows, 1]
};

/// The largest magnitude in a tensor that is not empty, as an fp32 scalar.
at::Tensor amax(const at::Tensor& x);

/// For each fp32 `amax`, the least power of two that brings it into the type's range. Dividing by a
/// power of two is exact, so a scale decides only what saturates and what underflows.
at::Tensor scale_for(const at::Tensor& amax, at::ScalarType type);

/// Rounds to nearest, and saturates. NaN stays NaN.
Scaled quantize(const at::Tensor& x, const at::Tensor& scale, at::ScalarType type);
at::Tensor dequantize(const Scaled& x, at::ScalarType type);

/// A contiguous copy, with zeros that fill each row up to a multiple of 16. `x` has one scale.
Scaled transposed(const Scaled& x);

/// a @ b.T, where each is contiguous with one scale, and b's sides are multiples of 16. A GPU may
/// sum in less than fp32 if `fast`.
at::Tensor scaled_product(const Scaled& a, const Scaled& b, at::ScalarType result_type,
                          bool fast = false);

}  // namespace actorpp::ops
