#pragma once

#include <string>
#include <vector>

#include "actorpp/topology.hpp"

// The keys of [pipeline] and [parallel] that `--set` fixes, and the planner therefore keeps.
namespace actorpp {

/// Whether `--set` gave the dotted key, or a key under it.
bool is_pinned(const Topology& topology, const std::string& key);

/// Makes the planner keep the key's present value.
void pin(Topology& topology, const std::string& key);

/// Each pinned key that the planner would otherwise choose, as in "pipeline.stages = 2".
std::vector<std::string> pinned_settings(const Topology& topology);

/// Throws InputError for a pinned value that the planner cannot keep.
void check_pins(const Topology& topology);

}  // namespace actorpp
