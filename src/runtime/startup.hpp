#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "actorpp/runtime.hpp"
#include "actors/job_setup.hpp"
#include "runtime/gpus.hpp"
#include "runtime/node_share.hpp"
#include "runtime/resume.hpp"
#include "runtime/run_inputs.hpp"
#include "runtime/session.hpp"
#include "runtime/stored_run.hpp"

// A runtime's start-up steps, in order. All ranks call each.
namespace actorpp {

struct OwnModel {
  Model model;
  Data data;
};

struct Startup {
  std::optional<OwnModel> own;
  std::shared_ptr<const TensorSource> own_weights;  // the initial ones
  std::filesystem::path model_folder;  // empty where a checkpoint has all that is needed
  std::filesystem::path base_folder;   // for a checkpoint that omits its base
  std::string data_line;               // what the user is told of the training's records
  StoredRun stored;
  RunInputs inputs;
  std::vector<Change> allowed_changes;
  std::unique_ptr<const ModelSpec> model;
  NodeShare share;
  std::optional<OpenGpus> gpus;
  JobSetup setup;

  Topology& topology() { return setup.assignment.topology; }
  const Topology& topology() const { return setup.assignment.topology; }
  const Layout& layout() const { return setup.placement->layout(); }
  bool has_folder() const { return !topology().output.dir.empty(); }
  bool has_data(DataUse use) const;
};

/// The topology, checked as a file is, with absolute paths. If the runtime `writes` and the
/// topology does not name `output.dir`, that is empty, and all that would write there is off. All
/// ranks must give the same one.
Topology checked_topology(const Session& session, const Topology& given, bool own_model,
                          bool writes);

/// Finds the stored run, the model and its tokenizer, resolves the layout, opens the GPUs, and
/// shares out the cores.
Startup start_up(Session& session, Topology topology, std::optional<OwnModel> own,
                 const RuntimeOptions& options);

/// The data, if there is any. The first rank has it, and those that hold the first piece.
std::shared_ptr<const Samples> open_data(const Session& session, Startup& startup, DataUse use);

/// For training, after `open_data`: resolves every `auto` in the topology, and tells the supervisor
/// what to save and how to rebalance.
void resolve_run(const Session& session, Startup& startup, const Rebalancer& rebalancer);

struct FoundRun {
  std::string finished;     // a line for the user, if `train` has nothing left to do
  bool has_weights = true;  // false if no checkpoint has those of the finished run
};
/// For training: finds the weights and the step to start from.
FoundRun find_start(const Session& session, Startup& startup, const RuntimeOptions& options);

}  // namespace actorpp
