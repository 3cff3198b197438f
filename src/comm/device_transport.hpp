#pragma once

#include <memory>

#include "comm/device_setup.hpp"
#include "comm/transport.hpp"

namespace actorpp {

/// Adds tensors on devices to a transport of host memory. They go over NCCL where the setup has a
/// link, announced first through `host`; else `host` carries them, from and to pinned memory.
/// Making and destroying it are collective.
std::unique_ptr<Transport> make_device_transport(std::unique_ptr<Transport> host,
                                                 DeviceSetup setup);

}  // namespace actorpp
