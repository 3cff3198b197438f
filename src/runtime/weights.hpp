#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "runtime/startup.hpp"

// Where a runtime's weights come from.
namespace actorpp {

/// The weights of model.source, which is in `folder`.
std::shared_ptr<const TensorSource> open_source(const Topology& topology,
                                                const std::filesystem::path& folder,
                                                const ModelSpec& model, const Notify& notify);

/// Adds the untrained weights to the sources, unless they are to be random.
void use_source_weights(const Session& session, Startup& startup);
/// Adds the stored checkpoint's tensors, and the base that it omits. Throws InputError if it is
/// another model's.
CheckpointState use_checkpoint(Startup& startup);

/// For inference: the stored run's weights, or else the source's. Returns what to call them. All
/// ranks call it.
std::string use_latest_weights(const Session& session, Startup& startup);

}  // namespace actorpp
