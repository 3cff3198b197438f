#pragma once

#include "runtime/startup.hpp"

namespace actorpp {

/// All ranks call it, once the run's start from the disk is known. It frees stale snapshots,
/// readies this run's, and moves the start to the newest whole one if that is later. `finished`:
/// the disk holds the run's end.
void set_up_snapshots(const Session& session, Startup& startup, bool overwrite, bool finished);

}  // namespace actorpp
