#include "ops/cuda/fused.hpp"
#include "ops/cuda/launch.hpp"
#include "spec/precision.hpp"

namespace actorpp::ops::cuda::fused {
namespace {

/// Unwritten, with its scales where cuBLASLt reads them. Those of single rows go down the rows.
/// Those of squares go along the rows, each of which starts at a multiple of 16 bytes.
Scaled empty_blocks(const at::Tensor& like, int64_t rows, int64_t columns, const Fp8Cast& cast) {
  const int64_t down = at::ceil_div(rows, cast.block_rows);
  const int64_t across = at::ceil_div(columns, fp8_block);
  return {like.new_empty({rows, columns}, cast.type),
          cast.block_rows == 1
              ? like.new_empty({across, down}, at::kFloat).t()
              : like.new_empty({down, at::round_up<int64_t>(across, 4)}, at::kFloat)
                    .narrow(1, 0, across),
          cast.block_rows};
}

/// False if `out` lacks the product's padding, or cuBLASLt has no algorithm.
bool multiplied_in_fp8(const at::Tensor& out, const Scaled& a, const Scaled& b,
                       const at::Tensor& addend, bool fast) {
  return out.size(0) == a.values.size(0) && out.size(1) == b.values.size(0) &&
         cuda_module().launcher().multiply({out, a.values, b.values.t(), addend, a.scale, b.scale,
                                            fast, a.block_rows, b.block_rows});
}

}  // namespace

// ATen would first copy a residual into the result. Products in fp32 stay with it all the same,
// since they follow its TF32 settings.
void matmul_into(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b,
                 const at::Tensor& addend) {
  const bool has_residual = addend.defined() && addend.dim() == 2 && out.numel() > 0 &&
                            addend.const_data_ptr() != out.const_data_ptr();
  if (has_residual && a.itemsize() == 2 && cuda_module().launcher().multiply({out, a, b, addend})) {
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
  if (!multiplied_in_fp8(out, a, b, addend, fast))
    reference::scaled_product_into(out, a, b, addend, fast);
}

Fp8Matrix cast_blocks_to_fp8(const at::Tensor& given, const Fp8Cast& cast) {
  using Kernel = kernel::CastBlocksToFp8;
  static_assert(Kernel::side == fp8_block);
  const at::Tensor x = as_matrix(given);
  const int64_t rows = at::round_up(x.size(0), fp8_multiple);
  const int64_t columns = at::round_up(x.size(1), fp8_multiple);
  const bool squares = cast.block_rows > 1;
  const auto [plain, transposed] =
      Fp8Matrix{cast.plain ? empty_blocks(x, rows, columns, cast) : Scaled{},
                cast.transposed ? empty_blocks(x, columns, rows, cast) : Scaled{}};
  const auto scales = [&](const Scaled& of) {
    return output(squares || !of.scale.defined() ? of.scale : of.scale.t());
  };
  launch(x,
         {{at::ceil_div(rows, fp8_block), at::ceil_div(columns, fp8_block), 1},
          {Kernel::max_threads, 1}},
         Kernel{input(x), output(plain.values), scales(plain), output(transposed.values),
                scales(transposed), squares, cast.type == at::kFloat8_e5m2});
  return {plain, transposed};
}

// cuBLASLt has no fast accumulation with blocks.
void block_product_into(const at::Tensor& out, const Scaled& a, const Scaled& b,
                        const at::Tensor& addend) {
  if (multiplied_in_fp8(out, a, b, addend, /*fast=*/false)) return;
  const at::Tensor product = out.new_empty({a.values.size(0), b.values.size(0)}, at::kFloat);
  TORCH_CHECK(multiplied_in_fp8(product, a, b, {}, /*fast=*/false), "cuBLASLt has no product of ",
              a.values.sizes(), " and ", b.values.sizes(), " with block scales");
  reference::store_product(out, product, addend);
}

}  // namespace actorpp::ops::cuda::fused
