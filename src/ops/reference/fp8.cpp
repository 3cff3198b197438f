#include <ATen/ceil_div.h>
#include <ATen/ops/_scaled_mm.h>
#include <ATen/ops/constant_pad_nd.h>

#include "ops/reference/reference.hpp"
#include "spec/precision.hpp"

namespace actorpp::ops::reference {
namespace {

/// A contiguous copy, unless `bytes` is all that already.
at::Tensor padded(const at::Tensor& bytes, bool pads_rows) {
  const auto lacking = [](int64_t side) { return at::round_up(side, fp8_multiple) - side; };
  const int64_t rows = pads_rows ? lacking(bytes.size(0)) : 0;
  const int64_t columns = lacking(bytes.size(1));
  if (rows + columns == 0) return bytes.contiguous();
  return at::constant_pad_nd(bytes, {0, columns, 0, rows}).contiguous();
}

}  // namespace

at::Tensor maxima(const at::Tensor& x) {
  const auto [least, greatest] = x.aminmax();
  return greatest.maximum(least.neg()).to(at::kFloat).view(1);
}

Fp8Matrix cast_to_fp8(const at::Tensor& x, const Fp8Cast& cast) {
  if (cast.observed.defined()) cast.observed.clamp_min_(reference::maxima(x).squeeze());
  const at::Tensor largest = cast.maxima.max();
  const at::Tensor scale = scale_for(largest.add(largest.eq(0)), cast.type);
  // As bytes, for which every device has its plain kernels.
  const at::Tensor bytes = quantize(x, scale, cast.type).values.view(at::kByte);
  Fp8Matrix result;
  if (cast.plain) result.plain = {padded(bytes, cast.pads_rows).view(cast.type), scale};
  if (cast.transposed) result.transposed = {padded(bytes.t(), true).view(cast.type), scale};
  return result;
}

void scaled_product_into(const at::Tensor& out, const Scaled& a, const Scaled& b,
                         const at::Tensor& addend, bool fast) {
  const at::Tensor product = at::_scaled_mm(a.values, b.values.t(), a.scale, b.scale, /*bias=*/{},
                                            /*scale_result=*/{}, at::kFloat, fast)
                                 .narrow(0, 0, out.size(0))
                                 .narrow(1, 0, out.size(1));
  if (addend.is_same(out)) {
    out.add_(product);
  } else {
    out.copy_(addend.defined() ? product.add_(addend) : product);
  }
}

}  // namespace actorpp::ops::reference
