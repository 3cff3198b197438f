#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "actorpp/runtime.hpp"
#include "actors/job_setup.hpp"
#include "runtime/host_share.hpp"
#include "runtime/session.hpp"

// The first steps of every runtime. All ranks call each.
namespace actorpp {

struct OwnModel {
  Model model;
  Data data;
};

struct Startup {
  std::optional<OwnModel> own;
  std::shared_ptr<const TensorSource> own_weights;  // the initial ones
  std::filesystem::path model_folder;
  std::unique_ptr<const ModelSpec> model;
  HostShare share;
  JobSetup setup;

  Topology& topology() { return setup.assignment.topology; }
  const Topology& topology() const { return setup.assignment.topology; }
  const Layout& layout() const { return setup.placement->layout(); }
  bool has_folder() const { return !topology().output.dir.empty(); }
  bool has_data(DataUse use) const;
};

/// Finds the model, resolves the layout, opens the GPUs, and shares out the cores.
Startup start_up(Session& session, Topology topology, std::optional<OwnModel> own);

/// The data, if there is any. The first rank has it, and those that hold the first piece.
std::shared_ptr<const Samples> open_data(const Session& session, const Startup& startup,
                                         DataUse use);

}  // namespace actorpp
