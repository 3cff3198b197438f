#pragma once

#include <ATen/core/Tensor.h>

// Checks of an operation's shapes, since the tuned kernels trust them.
namespace actorpp::ops {

inline void expect(const char* name, const at::Tensor& x, at::IntArrayRef sizes) {
  TORCH_CHECK(x.sizes() == sizes, name, " has shape ", x.sizes(), " where ", sizes, " is needed");
}
inline void expect_if_defined(const char* name, const at::Tensor& x, at::IntArrayRef sizes) {
  if (x.defined()) expect(name, x, sizes);
}
inline void expect_dimensions(const char* name, const at::Tensor& x, int64_t count) {
  TORCH_CHECK(x.dim() == count, name, " has shape ", x.sizes(), " where ", count,
              " dimensions are needed");
}

}  // namespace actorpp::ops
