#pragma once

#include <memory>

namespace actorpp {

/// Tells this thread's `operator_observer` of LibTorch's operators too, until the result is
/// dropped.
std::shared_ptr<void> observe_aten();

}  // namespace actorpp
