#pragma once

#include <filesystem>
#include <string>

#include "runtime/startup.hpp"

// Where a runtime's weights come from.
namespace actorpp {

/// Adds the untrained weights to the sources, unless they are to be random.
void use_source_weights(const Session& session, Startup& startup);
/// Adds a checkpoint's tensors to the sources. Throws InputError if it is another model's.
CheckpointState use_checkpoint(Startup& startup, const std::filesystem::path& folder);

/// The run's newest checkpoint, or an empty path. All ranks call it.
std::filesystem::path find_checkpoint(const Session& session, const Startup& startup);

/// For inference: the run's newest checkpoint, or else its model/, or else the source. Returns
/// what to call them. All ranks call it.
std::string use_latest_weights(const Session& session, Startup& startup);

}  // namespace actorpp
