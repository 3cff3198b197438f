#pragma once

#include "actorpp/topology.hpp"
#include "runtime/session.hpp"

namespace actorpp {

/// The topology, checked as a file is, with absolute paths. If the runtime `writes` and the
/// topology does not name `output.dir`, that is empty, and all that would write there is off. All
/// ranks call it, and must give the same one.
Topology checked_topology(const Session& session, const Topology& given, bool own_model,
                          bool writes);

}  // namespace actorpp
