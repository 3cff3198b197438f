#include "ops/fp8.hpp"

#include <ATen/ops/_scaled_mm.h>

#include "spec/precision.hpp"

namespace actorpp::ops {
namespace {

double largest_of(at::ScalarType type) { return type == at::kFloat8_e4m3fn ? 448 : 57344; }

}  // namespace

at::Tensor amax(const at::Tensor& x) {
  const auto [least, greatest] = x.aminmax();
  return greatest.maximum(least.neg()).to(at::kFloat);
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

Scaled transposed(const Scaled& x) {
  // As bytes, for which every device has its plain kernels.
  const at::Tensor bytes = x.values.view(at::kByte);
  const int64_t rows = bytes.size(0);
  const int64_t padding = (fp8_multiple - rows % fp8_multiple) % fp8_multiple;
  const at::Tensor result = bytes.new_empty({bytes.size(1), rows + padding});
  result.narrow(1, 0, rows).copy_(bytes.t());
  if (padding > 0) result.narrow(1, rows, padding).zero_();
  return {result.view(x.values.scalar_type()), x.scale};
}

at::Tensor scaled_product(const Scaled& a, const Scaled& b, at::ScalarType result_type, bool fast) {
  // A GPU's rules, held to everywhere so that tests without one check them.
  TORCH_CHECK(a.values.is_contiguous() && b.values.is_contiguous(), "fp8 needs contiguous factors");
  TORCH_CHECK(b.values.size(0) % fp8_multiple == 0 && b.values.size(1) % fp8_multiple == 0,
              "fp8 cannot multiply by a matrix of ", b.values.sizes());
  TORCH_CHECK(
      a.values.scalar_type() == at::kFloat8_e4m3fn || b.values.scalar_type() == at::kFloat8_e4m3fn,
      "fp8 needs one factor in e4m3");
  return at::_scaled_mm(a.values, b.values.t(), a.scale, b.scale, /*bias=*/{}, /*scale_result=*/{},
                        result_type, fast);
}

}  // namespace actorpp::ops
