#include "ops/fp8.hpp"

#include "device/operator_scope.hpp"
#include "ops/cuda/kernel_table.hpp"
#include "spec/precision.hpp"

namespace actorpp::ops {
namespace {

double largest_of(at::ScalarType type) { return type == at::kFloat8_e4m3fn ? 448 : 57344; }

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
  return {x.div(scale).clamp_(-limit, limit).to(type).contiguous(), scale};
}

at::Tensor dequantize(const Scaled& x, at::ScalarType type) {
  return x.values.to(type).mul_(x.scale);
}

Fp8Matrix cast_to_fp8(const at::Tensor& x, const Fp8Cast& cast) {
  TORCH_CHECK(x.dim() == 2 && x.numel() > 0, "a matrix of ", x.sizes(), " cannot be cast to fp8");
  const OperatorScope scope("fp8 cast", 0, x, x.numel() * (int{cast.plain} + int{cast.transposed}));
  return cuda::kernels_for(x).cast_to_fp8(x, cast);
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
  const OperatorScope scope("fp8 matmul", 2.0 * out.numel() * a.values.size(1), out, a.values,
                            b.values, addend);
  cuda::kernels_for(out).scaled_product_into(out, a, b, addend, fast);
}

}  // namespace actorpp::ops
