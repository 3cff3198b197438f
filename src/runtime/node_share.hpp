#pragma once

#include "comm/transport.hpp"
#include "plan/search/default_layout.hpp"

namespace actorpp {

/// All ranks call it. Cores are divided among the ranks that may run on them.
NodeShare share_node(Transport& transport);

/// All ranks call it, and get the fewest cores and the least memory that any of them has.
NodeShare least_share(Transport& transport, NodeShare share);

}  // namespace actorpp
