#pragma once

#include <ATen/core/Tensor.h>

// Matrices in fp8, on any device. Nothing here reads a value on the host. `type` is
// at::kFloat8_e4m3fn or at::kFloat8_e5m2.
namespace actorpp::ops {

/// Stands for values * scale.
struct Scaled {
  at::Tensor values;       // [rows, columns]
  at::Tensor scale;        // fp32: one number, [rows, 1], or a matrix with one for each block
  int64_t block_rows = 0;  // 0 without blocks, else 1 or fp8_block. A block has fp8_block columns
};

/// An fp32 vector whose greatest is the largest magnitude in x, which is not empty.
at::Tensor maxima(const at::Tensor& x);

/// For each fp32 `amax`, the least power of two that brings it into the type's range. Dividing by a
/// power of two is exact, so a scale decides only what saturates and what underflows.
at::Tensor scale_for(const at::Tensor& amax, at::ScalarType type);

/// Rounds to nearest, and saturates. NaN stays NaN.
Scaled quantize(const at::Tensor& x, const at::Tensor& scale, at::ScalarType type);
at::Tensor dequantize(const Scaled& x, at::ScalarType type);

/// A scale for each element of a matrix of `sizes`, from one for each block.
at::Tensor spread_scales(const at::Tensor& scales, int64_t block_rows, at::IntArrayRef sizes);

/// What to make of a matrix.
struct Fp8Cast {
  at::ScalarType type = at::kFloat8_e4m3fn;
  at::Tensor maxima;  // the scale is for the greatest of these, or for 1 if all are zero
  bool plain = true;
  bool transposed = false;
  bool pads_rows = false;  // of the plain result
  at::Tensor observed;     // if defined, an fp32 scalar that rises to the matrix's amax
  /// Unless it is 0, each block of each result is scaled by its own amax. `maxima` and `observed`
  /// are then not used, and the rows are always padded.
  int64_t block_rows = 0;
};
/// Each is contiguous, with zeros that fill each row up to a multiple of 16. The transpose's number
/// of rows is filled up too. Without blocks both have the same single scale.
struct Fp8Matrix {
  Scaled plain;
  Scaled transposed;
};
/// x is not empty.
Fp8Matrix cast_to_fp8(const at::Tensor& x, const Fp8Cast& cast);

/// out = a @ b.T + addend, with the addend as in matmul_into. The factors are as `cast_to_fp8`
/// makes them, b with its rows padded, and `out` leaves the product's padding out. A GPU may sum in
/// less than fp32 if `fast`. If one factor has blocks both do, and those of `a` have one row.
void scaled_product_into(const at::Tensor& out, const Scaled& a, const Scaled& b,
                         const at::Tensor& addend = {}, bool fast = false);
/// The same for a new `out`, which may be the first rows of a longer tensor.
at::Tensor scaled_product(at::IntArrayRef sizes, at::ScalarType type, const Scaled& a,
                          const Scaled& b, const at::Tensor& addend, bool fast = false);

}  // namespace actorpp::ops
