#pragma once

#include <string>

#include "plan/search/default_layout.hpp"
#include "runtime/session.hpp"

namespace actorpp {

std::string host_name();

/// All ranks call it. Cores are divided among the ranks that may run on them.
NodeShare share_node(const Session& session);

/// All ranks call it, and get the fewest cores and the least memory that any of them has.
NodeShare least_share(const Session& session, NodeShare share);

}  // namespace actorpp
