#pragma once

#include <optional>
#include <string>

#include "actorpp/topology.hpp"
#include "cost/memory.hpp"
#include "mesh/layout.hpp"

namespace actorpp {

/// Whether a layout fits, as `check` and `simulate` say it.
struct Fit {
  double needed_bytes = 0;  // by the fullest device, or by all ranks where they share this machine
  std::optional<double> memory_bytes;  // what that has; a hardware file need not say
  std::optional<bool> fits;
  std::string text;  // whole lines
};

/// With neither `device_bytes`, hardware nor a GPU in the topology, the ranks share this machine.
bool shares_this_machine(const Topology& topology, std::optional<double> device_bytes);

/// What a run may take of each device: `device_bytes` or else the hardware's memory, and at most
/// parallel.memory_limit. Empty if none of them is known.
std::optional<double> usable_bytes(const Topology& topology, std::optional<double> device_bytes);

/// `device_bytes` takes the place of the hardware's memory. Without a device map, a rank is taken
/// to have one device, as it is by the planner.
Fit judge_fit(const Topology& topology, const MemoryModel& memory, const Layout& layout,
              std::optional<double> device_bytes);

}  // namespace actorpp
