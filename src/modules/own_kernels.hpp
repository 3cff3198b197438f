#pragma once

#include <c10/core/impl/LocalDispatchKeySet.h>

namespace actorpp::modules {

/// While it lives, this thread's fp32 matrix products and unmasked attention on the CPU run on the
/// kernels of the built-in models. They are reached beneath autograd, whose graph stays the same.
class OwnKernels {
 public:
  OwnKernels();

 private:
  c10::impl::IncludeDispatchKeyGuard intercept_;
};

}  // namespace actorpp::modules
