#pragma once

#include <memory>

#include "comm/transport.hpp"

namespace actorpp::testing {

/// The transport of this test program's ranks: `local` for one, else `mpi`. All ranks call it.
std::unique_ptr<Transport> connect_ranks();

}  // namespace actorpp::testing
