#pragma once

#include <string>
#include <vector>

#include "actorpp/topology.hpp"

// A topology's values by dotted key: "optimizer.lr", "model.config.hidden_size",
// "data.fields.prompt".
namespace actorpp {

/// The keys whose values differ, or that only one of the two sets.
std::vector<std::string> differing_keys(const Topology& first, const Topology& second);

/// The value of `key` as TOML, or "unset".
std::string value_text(const Topology& topology, const std::string& key);

}  // namespace actorpp
