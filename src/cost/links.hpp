#pragma once

#include "cost/hardware.hpp"
#include "mesh/layout.hpp"

namespace actorpp {

/// What one member of a group pays for a round of messages to the others.
struct GroupLink {
  double latency_seconds = 0;
  double seconds_per_byte = 0;
  bool within_node = true;

  double seconds(double bytes, double rounds = 1) const {
    return bytes > 0 ? rounds * latency_seconds + bytes * seconds_per_byte : 0;
  }
};

/// The links of each axis's worst-placed group, when consecutive workers fill each node.
struct Links {
  GroupLink stages;
  GroupLink data_parallel;  // under hybrid sharding, within a ZeRO group
  GroupLink context;
  GroupLink tensor;
  GroupLink replicate;  // between ZeRO groups
  GroupLink expert;
  GroupLink expert_data_parallel;
};

/// Of `frame`, only the axes are read.
Links links_of(const Hardware& hardware, const Layout& frame, int stages);

}  // namespace actorpp
