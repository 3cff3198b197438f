#include "tests/ops/expert_cases.hpp"
#include "tests/ops/gpu_support.hpp"

namespace actorpp::ops::testing {
namespace {

TEST_CASE("the experts' fused products and weighted sums match" * doctest::skip(without_gpu)) {
  for (const auto& [type, limit] :
       {std::pair(at::kFloat, 1e-5), {at::kBFloat16, 8e-3}, {at::kHalf, 1e-3}}) {
    const auto place = [own = type](const at::Tensor& x) { return placed(x, own); };
    CAPTURE(limit);
    check_grouped_products(place, limit);
    check_mixing(place, limit);
  }
}

}  // namespace
}  // namespace actorpp::ops::testing
