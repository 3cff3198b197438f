#pragma once

#include <functional>
#include <string>
#include <vector>

#include "device/device.hpp"
#include "device/nccl.hpp"

namespace actorpp {

struct Endpoint {
  int rank = 0;
  at::Device device = at::kCPU;
  bool operator==(const Endpoint&) const = default;
};

/// One direction between two devices of different ranks.
struct Link {
  Endpoint from;
  Endpoint to;
  bool operator==(const Link&) const = default;
};

/// How tensors on devices travel between ranks.
struct DeviceSetup {
  std::vector<Link> links;       // the whole job's, the same on every rank
  Nccl* nccl = nullptr;          // needed only with links
  double opening_seconds = 60;   // for all of a rank's links to open, and again to close
  double transfer_seconds = 60;  // for a transfer to end, once those before it have
  /// Called when the job cannot end in order. It should end the process.
  std::function<void(const std::string& text)> fatal;
};

}  // namespace actorpp
