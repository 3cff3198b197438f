#include "ops/cuda/fused.hpp"
#include "ops/cuda/launch.hpp"
#include "spec/precision.hpp"

namespace actorpp::ops::cuda::fused {

// ATen would first copy a residual into the result. Products in fp32 stay with it all the same,
// since they follow its TF32 settings.
void matmul_into(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b,
                 const at::Tensor& addend) {
  const bool has_residual = addend.defined() && addend.dim() == 2 && out.numel() > 0 &&
                            addend.const_data_ptr() != out.const_data_ptr();
  if (has_residual && a.scalar_type() == at::kBFloat16 &&
      cuda_module().launcher().multiply({out, a, b, addend})) {
    return;
  }
  reference::matmul_into(out, a, b, addend);
}

Fp8Matrix cast_to_fp8(const at::Tensor& given, const Fp8Cast& cast) {
  const at::Tensor x = as_matrix(given);
  const int64_t rows = at::round_up(x.size(0), fp8_multiple);
  const int64_t columns = at::round_up(x.size(1), fp8_multiple);
  const at::Tensor scale = x.new_empty({}, at::kFloat);
  Fp8Matrix result;
  if (cast.plain) {
    result.plain = {x.new_empty({cast.pads_rows ? rows : x.size(0), columns}, cast.type), scale};
  }
  if (cast.transposed) result.transposed = {x.new_empty({columns, rows}, cast.type), scale};
  // A warp takes 4 x 8 squares, so that it writes whole sectors of both results.
  launch(x, by_packets<kernel::CastToFp8>(packets_in(rows), packets_in(columns), 8),
         kernel::CastToFp8{input(x), input(cast.maxima), output(scale), output(result.plain.values),
                           output(result.transposed.values), output(cast.observed),
                           cast.type == at::kFloat8_e5m2});
  return result;
}

void scaled_product_into(const at::Tensor& out, const Scaled& a, const Scaled& b,
                         const at::Tensor& addend, bool fast) {
  const bool unpadded = out.size(0) == a.values.size(0) && out.size(1) == b.values.size(0);
  if (unpadded && cuda_module().launcher().multiply(
                      {out, a.values, b.values.t(), addend, a.scale, b.scale, fast})) {
    return;
  }
  reference::scaled_product_into(out, a, b, addend, fast);
}

}  // namespace actorpp::ops::cuda::fused
