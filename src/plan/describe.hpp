#pragma once

#include <string>

#include "protocol/layout.hpp"

namespace actorpp {

/// "PP", "DP", "PP+DP" or "single".
std::string mode_of(const Layout& layout);

/// What a stage holds: "embedding, blocks 0-2".
std::string describe_layers(const Layout& layout, int stage);

}  // namespace actorpp
