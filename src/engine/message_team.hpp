#pragma once

#include <memory>

#include "device/device.hpp"
#include "engine/outlet.hpp"
#include "models/team.hpp"
#include "protocol/layout.hpp"

namespace actorpp {

/// `worker`'s team on one of the two team channels, or null if it would be alone in it. Members
/// talk through their inboxes. `outlet` and `stream` must outlive it.
std::unique_ptr<Team> make_message_team(protocol::Awaited::Channel channel, const Layout& layout,
                                        int worker, const Outlet& outlet, Stream& stream);

}  // namespace actorpp
