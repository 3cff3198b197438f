#include "tests/ops/expert_cases.hpp"

namespace actorpp::ops::testing {
namespace {

TEST_CASE("the experts' products and weighted sums match in every type") {
  for (const auto& [type, limit] :
       {std::pair(at::kFloat, 3e-6), {at::kBFloat16, 8e-3}, {at::kHalf, 1e-3}}) {
    const auto place = [own = type](const at::Tensor& x) { return x.to(own); };
    CAPTURE(limit);
    check_grouped_products(place, limit);
    check_mixing(place, limit);
  }
}

}  // namespace
}  // namespace actorpp::ops::testing
