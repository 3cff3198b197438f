#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "actorpp/events.hpp"
#include "actorpp/topology.hpp"
#include "data/hub.hpp"
#include "store/manifest.hpp"
#include "store/pinned_inputs.hpp"

// The trained weights that a folder holds, and what they were trained with. All throw InputError.
namespace actorpp {

struct StoredRun {
  StoredRun() = default;
  /// `weights` is a checkpoint, or the folder of a model or of an adapter.
  explicit StoredRun(std::filesystem::path weights);
  StoredRun(std::filesystem::path checkpoint, Manifest its_manifest);

  bool is_adapter() const;
  /// An adapter's base, if it was exported with it; or else the folder of a whole model.
  std::optional<std::filesystem::path> whole_model() const;

  std::filesystem::path folder;  // empty if nothing has been trained
  bool is_checkpoint = false;
  int64_t step = 0;
  std::optional<Topology> topology;
  PinnedInputs inputs;
  std::string config_json;  // of a checkpoint
  std::string data_fingerprint;
  bool omits_base = false;  // a checkpoint that leaves the frozen weights to model.source
  Manifest manifest;        // of a checkpoint; it may be a summary
};

/// The newest sound checkpoint, or an empty path.
std::filesystem::path resumable_checkpoint(const std::filesystem::path& run_dir,
                                           const Notify& notify,
                                           const CheckFiles& check = check_files);

/// The folder itself if it is a checkpoint, a model or an adapter. Of a run: the newer of its
/// newest sound checkpoint and its model/, or an empty path.
std::filesystem::path newest_weights(const std::filesystem::path& folder, const Notify& notify,
                                     const CheckFiles& check = check_files);

/// Likewise, for a folder that the user named, which must have some.
StoredRun require_stored_run(const std::filesystem::path& folder, const Notify& notify);

/// The topology of what was stored. For a model or an adapter that is in no run, one that loads it.
Topology topology_of(const StoredRun& stored);

/// The folder of model.source. If that has moved with the run's folder, `topology` follows it.
std::filesystem::path fetch_base(Topology& topology, const StoredRun& stored, Fetch what,
                                 const Notify& notify);

}  // namespace actorpp
