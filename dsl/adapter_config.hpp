#pragma once

#include <filesystem>

#include "actorpp/topology.hpp"

namespace actorpp::dsl {

/// What a PEFT adapter's folder says of [model] and [model.lora]. Throws InputError.
Topology::Model read_adapter_config(const std::filesystem::path& folder);

}  // namespace actorpp::dsl
