#pragma once

#include <optional>
#include <string>

#include "actorpp/topology.hpp"
#include "base/computed_list.hpp"
#include "cost/hardware.hpp"

namespace actorpp {

inline constexpr int max_workers = 65536;

/// `parallel.replicas`, or the fewest that `ranks` can share out. Throws InputError.
int resolve_replicas(const Topology& topology, int ranks);

/// "cpu" or "cuda:N" for each worker, as on one node. Throws InputError.
ComputedList<std::string> resolve_devices(const Topology& topology, int replicas);

bool on_accelerators(const ComputedList<std::string>& devices);

/// For a run on the CPU: throws InputError if the topology asks for NCCL.
void check_cpu_transport(const Topology& topology);

/// What `pipeline.hardware` names; empty for "auto". Throws InputError.
std::optional<Hardware> named_hardware(const Topology& topology);

/// Whether the topology names a GPU, as its device or its hardware, whatever its layout.
bool asks_for_accelerators(const Topology& topology);

/// What costs are estimated for: the named hardware, if it is of the kind that the topology asks
/// for.
Hardware assumed_hardware(const Topology& topology);

}  // namespace actorpp
