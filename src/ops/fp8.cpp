#include "ops/fp8.hpp"

#include <algorithm>

#include "device/operator_scope.hpp"
#include "ops/cuda/kernel_table.hpp"
#include "spec/precision.hpp"

namespace actorpp::ops {
namespace {

double largest_of(at::ScalarType type) { return type == at::kFloat8_e4m3fn ? 448 : 57344; }

/// ATen gives a tensor without dimensions its partner's type, and a scale may not fit fp16.
at::Tensor scale_beside(at::ScalarType partner, const at::Tensor& scale) {
  return partner == at::kHalf && scale.dim() == 0 ? scale.view(1) : scale;
}

}  // namespace

at::Tensor maxima(const at::Tensor& x) {
  const OperatorScope scope("fp8 amax", 0, x);
  return cuda::kernels_for(x).maxima(x);
}

at::Tensor scale_for(const at::Tensor& amax, at::ScalarType type) {
  constexpr double least_scale = 0x1p-60;  // so that the product of two is a normal number
  constexpr int fraction_bits = 0x007fffff;
  constexpr int exponent_bits = 0x7f800000;
  const at::Tensor ratio = amax.div(largest_of(type)).clamp_min_(least_scale);
  ratio.view(at::kInt).add_(fraction_bits).bitwise_and_(exponent_bits);
  return ratio;
}

Scaled quantize(const at::Tensor& x, const at::Tensor& scale, at::ScalarType type) {
  const double limit = largest_of(type);
  return {x.div(scale_beside(x.scalar_type(), scale)).clamp_(-limit, limit).to(type).contiguous(),
          scale};
}

at::Tensor dequantize(const Scaled& x, at::ScalarType type) {
  return x.values.to(type).mul_(x.block_rows > 0
                                    ? spread_scales(x.scale, x.block_rows, x.values.sizes())
                                    : scale_beside(type, x.scale));
}

at::Tensor spread_scales(const at::Tensor& scales, int64_t block_rows, at::IntArrayRef sizes) {
  const int64_t down = std::min(block_rows, sizes[0]);
  const int64_t across = std::min(fp8_block, sizes[1]);
  return scales.unsqueeze(1)
      .unsqueeze(3)
      .expand({-1, down, -1, across})
      .reshape({scales.size(0) * down, -1})
      .narrow(0, 0, sizes[0])
      .narrow(1, 0, sizes[1]);
}

Fp8Matrix cast_to_fp8(const at::Tensor& x, const Fp8Cast& cast) {
  TORCH_CHECK(x.dim() == 2 && x.numel() > 0, "a matrix of ", x.sizes(), " cannot be cast to fp8");
  const OperatorScope scope("fp8 cast", 0, x, x.numel() * (int{cast.plain} + int{cast.transposed}));
  const cuda::KernelTable& kernels = cuda::kernels_for(x);
  return (cast.block_rows > 0 ? kernels.cast_blocks_to_fp8 : kernels.cast_to_fp8)(x, cast);
}

void scaled_product_into(const at::Tensor& out, const Scaled& a, const Scaled& b,
                         const at::Tensor& addend, bool fast) {
  // A GPU's rules, held to everywhere so that tests without one check them.
  TORCH_CHECK(a.values.is_contiguous() && b.values.is_contiguous(), "fp8 needs contiguous factors");
  TORCH_CHECK(b.values.size(0) % fp8_multiple == 0 && b.values.size(1) % fp8_multiple == 0,
              "fp8 cannot multiply by a matrix of ", b.values.sizes());
  TORCH_CHECK(
      a.values.scalar_type() == at::kFloat8_e4m3fn || b.values.scalar_type() == at::kFloat8_e4m3fn,
      "fp8 needs one factor in e4m3");
  TORCH_CHECK(b.block_rows > 0 ? a.block_rows == 1 : a.block_rows == 0,
              "fp8 cannot multiply blocks of ", a.block_rows, " rows by blocks of ", b.block_rows);
  const OperatorScope scope("fp8 matmul", 2.0 * out.numel() * a.values.size(1), out, a.values,
                            b.values, addend);
  if (a.block_rows == 0) return cuda::kernels_for(out).scaled_product_into(out, a, b, addend, fast);
  // The casts from bf16 lay the scales out, so their table has the product for either type of
  // `out`.
  cuda::kernels_for(out, at::kBFloat16).block_product_into(out, a, b, addend);
}

// With room for the padding's rows, a GPU writes the product where it stays.
at::Tensor scaled_product(at::IntArrayRef sizes, at::ScalarType type, const Scaled& a,
                          const Scaled& b, const at::Tensor& addend, bool fast) {
  const at::Tensor whole = a.values.new_empty({a.values.size(0), sizes[1]}, type);
  const bool is_padded = whole.size(0) > sizes[0];
  at::Tensor out = is_padded ? whole.narrow(0, 0, sizes[0]) : whole;
  const bool adds_in_place = is_padded && addend.defined() && addend.dim() == 2;
  if (adds_in_place) out.copy_(addend);
  scaled_product_into(whole, a, b, adds_in_place ? whole : addend, fast);
  return out;
}

}  // namespace actorpp::ops
