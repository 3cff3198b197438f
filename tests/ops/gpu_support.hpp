#pragma once

#include <cstdlib>

#include "tests/support/ranks.hpp"
// Last, for doctest's sake.
#include "tests/ops/support.hpp"

namespace actorpp::ops::testing {

inline const bool without_gpu = std::getenv("TRANSPORT") == nullptr;

inline at::Device gpu() { return actorpp::testing::device_of_rank(0); }

inline at::Tensor placed(const at::Tensor& x, at::ScalarType type = at::kFloat) {
  return x.to(gpu(), type, /*non_blocking=*/false, /*copy=*/true);
}
inline at::Tensor exact(const at::Tensor& x) { return x.defined() ? wide(x.cpu()) : x; }

}  // namespace actorpp::ops::testing
