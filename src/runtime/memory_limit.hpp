#pragma once

#include "runtime/startup.hpp"

namespace actorpp {

/// Once the devices are open: resolves offload = "auto", refuses a parallel.memory_limit that
/// cannot be met, and has the supervisor hold both against the first steps' measured peak.
void apply_memory_limit(const Session& session, Startup& startup);

}  // namespace actorpp
