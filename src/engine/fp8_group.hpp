#pragma once

#include <memory>

#include "comm/process_group.hpp"

namespace actorpp {

/// fp8.communication = "all". Tensors cross `inner` in e4m3, with a scale for each 128 elements,
/// and are summed after they arrive. The loss's statistics, which are float64, cross as they are.
/// Of the collectives in place it takes only the all-gather.
///
/// Both must outlive the result, and the worker computes on `stream`.
std::unique_ptr<ProcessGroup> make_fp8_group(ProcessGroup& inner, Stream& stream);

}  // namespace actorpp
