#pragma once

#include <memory>

#include "comm/process_group.hpp"

namespace actorpp {

/// fp8.communication = "all". Activations, their gradients and gathered weights cross `inner` in
/// e4m3, with a scale for each 128 elements. Sums are taken after arrival, in fp32. The sums of
/// weights' gradients and the loss's statistics cross as they are.
///
/// Both must outlive the result, and the worker computes on `stream`.
std::unique_ptr<ProcessGroup> make_fp8_group(ProcessGroup& inner, Stream& stream);

}  // namespace actorpp
