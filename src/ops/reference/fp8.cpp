#include <ATen/ceil_div.h>
#include <ATen/ops/_scaled_mm.h>
#include <ATen/ops/constant_pad_nd.h>

#include <algorithm>

#include "ops/reference/reference.hpp"
#include "spec/precision.hpp"

namespace actorpp::ops::reference {
namespace {

/// A contiguous copy whose sides are multiples of those given, unless `x` is all that already.
at::Tensor padded(const at::Tensor& x, int64_t row_multiple, int64_t column_multiple) {
  const int64_t rows = at::round_up(x.size(0), row_multiple) - x.size(0);
  const int64_t columns = at::round_up(x.size(1), column_multiple) - x.size(1);
  if (rows + columns == 0) return x.contiguous();
  return at::constant_pad_nd(x, {0, columns, 0, rows}).contiguous();
}

Scaled in_blocks(const at::Tensor& given, const Fp8Cast& cast) {
  const at::Tensor x = padded(given, fp8_multiple, fp8_multiple);
  const int64_t down = std::min(cast.block_rows, x.size(0));
  const int64_t across = std::min(fp8_block, x.size(1));
  const at::Tensor blocks =
      padded(x.abs(), down, across).unflatten(1, {-1, across}).unflatten(0, {-1, down});
  const at::Tensor scales = scale_for(blocks.amax({1, 3}).to(at::kFloat), cast.type);
  return {quantize(x, spread_scales(scales, cast.block_rows, x.sizes()), cast.type).values, scales,
          cast.block_rows};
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
  if (cast.plain)
    result.plain = {padded(bytes, cast.pads_rows ? fp8_multiple : 1, fp8_multiple).view(cast.type),
                    scale};
  if (cast.transposed)
    result.transposed = {padded(bytes.t(), fp8_multiple, fp8_multiple).view(cast.type), scale};
  return result;
}

void scaled_product_into(const at::Tensor& out, const Scaled& a, const Scaled& b,
                         const at::Tensor& addend, bool fast) {
  store_product(out,
                at::_scaled_mm(a.values, b.values.t(), a.scale, b.scale, /*bias=*/{},
                               /*scale_result=*/{}, at::kFloat, fast),
                addend);
}

Fp8Matrix cast_blocks_to_fp8(const at::Tensor& x, const Fp8Cast& cast) {
  return {cast.plain ? in_blocks(x, cast) : Scaled{},
          cast.transposed ? in_blocks(x.t(), cast) : Scaled{}};
}

// The CPU's _scaled_mm takes no blocks. Scales are powers of two, so widening rounds nothing.
void block_product_into(const at::Tensor& out, const Scaled& a, const Scaled& b,
                        const at::Tensor& addend) {
  store_product(out, matmul(dequantize(a, at::kFloat), dequantize(b, at::kFloat).t()), addend);
}

void store_product(const at::Tensor& out, const at::Tensor& product, const at::Tensor& addend) {
  const at::Tensor wanted = product.narrow(0, 0, out.size(0)).narrow(1, 0, out.size(1));
  if (addend.is_same(out)) {
    out.add_(wanted);
  } else {
    out.copy_(addend.defined() ? wanted.add_(addend) : wanted);
  }
}

}  // namespace actorpp::ops::reference
