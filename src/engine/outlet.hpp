#pragma once

#include <functional>

#include "engine/inbox.hpp"
#include "engine/ledger.hpp"
#include "protocol/messages.hpp"

namespace actorpp {

/// How a worker reaches the rest of the job. All are safe on any thread.
struct Outlet {
  std::function<void(protocol::Envelope)> post;
  std::function<double()> now;
  Inbox* inbox = nullptr;  // this worker's
  Ledger* ledger = nullptr;
};

}  // namespace actorpp
