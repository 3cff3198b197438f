#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "actors/run_job.hpp"
#include "cli/host_share.hpp"
#include "cli/session.hpp"
#include "data/batches.hpp"

// The steps that run, eval and generate share. All ranks call each.
namespace actorpp::cli {

struct Startup {
  std::filesystem::path model_folder;
  std::unique_ptr<const ModelSpec> model;
  HostShare share;
  JobSetup setup;

  Topology& topology() { return setup.assignment.topology; }
  const Layout& layout() const { return setup.placement->layout(); }
};

/// Finds the model, resolves the layout, opens the GPUs, and sets the threads.
Startup start_up(const Session& session, Topology topology);

/// The data, on the ranks that hold the first piece; null on the others.
std::shared_ptr<const Batches> open_data(const Session& session, Startup& startup, DataUse use);

/// Adds `model.source`'s weights to the sources, unless they are to be random.
void use_source_weights(const Session& session, Startup& startup);
/// Adds a checkpoint's tensors to the sources. Throws InputError if it is another model's.
CheckpointState use_checkpoint(Startup& startup, const std::filesystem::path& folder);

/// For eval and generate: the run's newest checkpoint, or else its model/, or else the source.
/// Says which.
void use_latest_weights(const Session& session, Startup& startup);

}  // namespace actorpp::cli
