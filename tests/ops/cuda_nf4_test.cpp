#include <ATen/ops/empty.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/zeros.h>

#include "ops/nf4.hpp"
#include "ops/reference/reference.hpp"
#include "tests/ops/gpu_support.hpp"

namespace actorpp::ops::testing {
namespace {

TEST_CASE("NF4 gives the same codes and values on a GPU, from any element on" *
          doctest::skip(without_gpu)) {
  for (const int64_t group : {1, 16, 64}) {
    const at::Tensor values = at::randn({11 * group});
    const at::Tensor maxima = values.view({-1, group}).abs().amax(1).mul(1.25);
    const at::Tensor codes = quantize_nf4(values, maxima, group);
    const at::Tensor placed_maxima = placed(maxima, at::kFloat);
    const at::Tensor placed_codes = quantize_nf4(placed(values, at::kFloat), placed_maxima, group);
    CHECK(placed_codes.cpu().equal(codes));
    for (const at::ScalarType type : {at::kFloat, at::kBFloat16, at::kHalf}) {
      const at::Tensor expected = at::empty({2, 3 * group + 1}, type);
      const at::Tensor out = placed(at::zeros(expected.sizes()), type);
      dequantize_nf4(expected, {codes, maxima, group, /*first=*/3});
      dequantize_nf4(out, {placed_codes, placed_maxima, group, /*first=*/3});
      CHECK(out.cpu().equal(expected));
      reference::dequantize_nf4(out.zero_(), {placed_codes, placed_maxima, group, /*first=*/3});
      CHECK(out.cpu().equal(expected));
    }
  }
}

}  // namespace
}  // namespace actorpp::ops::testing
