#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "actorpp/events.hpp"
#include "protocol/best_evaluation.hpp"
#include "store/companions.hpp"
#include "store/files.hpp"
#include "store/pinned_inputs.hpp"
#include "store/tensor_source.hpp"

namespace actorpp {

/// All of a run's state that is not a tensor.
struct CheckpointState {
  int64_t step = 0;
  int64_t updates = 0;  // steps that were not skipped
  int64_t cursor = 0;   // samples taken
  std::string topology_toml;
  std::string config_json;
  std::string data_fingerprint;
  PinnedInputs inputs;
  std::optional<std::pair<double, int64_t>> loss_scale;  // and the finite steps since it changed
  bool omits_base = false;  // the frozen weights under an adapter are model.source's
  protocol::BestEvaluation best;
  std::string eval_fingerprint;  // of the data that `best` is for
};

struct Manifest;

using Digests = std::map<std::string, FileDigest>;  // by the file's name

/// Reads every byte of those files of a folder against their checksums. Throws InputError.
void check_files(const std::filesystem::path& folder, const Digests& files);
using CheckFiles = std::function<decltype(check_files)>;
/// Shares for that many ranks to check.
std::vector<Digests> divide_files(const Digests& files, int ranks);

class DamagedCheckpoints : public InputError {
 public:
  using InputError::InputError;
};

std::filesystem::path checkpoint_folder(const std::filesystem::path& run_dir, int64_t step);

/// Throws RunError if most of a weight's values are far beyond any that a working model has.
void refuse_diverged(const std::vector<TensorSlice>& slices);

/// Writes one worker's part durably, where no reader looks. Returns a receipt for
/// `publish_checkpoint`. Throws RunError.
std::string write_checkpoint_part(const std::filesystem::path& run_dir, int64_t step, int part,
                                  const std::vector<TensorSlice>& slices);

/// The same for the frozen weights, which no worker saves. It holds a few rows at a time.
std::string write_frozen_part(const std::filesystem::path& run_dir, const CheckpointState& state,
                              const ModelSpec& model, const TensorSource& weights);

std::filesystem::path best_link(const std::filesystem::path& run_dir);
/// Points checkpoints/best at that step's checkpoint, or with 0 removes it. Throws RunError.
void link_best_checkpoint(const std::filesystem::path& run_dir, int64_t step);

/// Adds the manifest and the companions, and renames the folder to checkpoints/step-N. Throws
/// RunError.
void publish_checkpoint(const std::filesystem::path& run_dir, const CheckpointState& state,
                        const std::vector<std::string>& receipts, const Companions& companions);

/// Of the checkpoints up to `step`, deletes all but the newest `keep` and the best. Users' files in
/// them stay.
void retire_checkpoints(const std::filesystem::path& run_dir, int64_t step, int keep,
                        const Notify& notify);

/// The newest checkpoint whose checksums hold, after naming each damaged one; empty if there are
/// none. Throws DamagedCheckpoints if all are, and another error at one that cannot be read or is
/// from a newer actorpp. It changes nothing on disk.
std::optional<std::filesystem::path> newest_checkpoint(const std::filesystem::path& run_dir,
                                                       const Notify& notify,
                                                       const CheckFiles& check = check_files);

/// The highest step that has a checkpoint, sound or not, by the folders' names; 0 if none has.
int64_t last_published_step(const std::filesystem::path& run_dir);
/// Whether any step's folder has a manifest, sound or not. Other programs' step folders have none.
bool has_checkpoint(const std::filesystem::path& run_dir);

/// Removes what a dead run left half written, and sets aside damaged checkpoints after `step`.
void tidy_checkpoints(const std::filesystem::path& run_dir, int64_t step,
                      const Notify& notify = {});

struct OpenCheckpoint {
  CheckpointState state;
  std::shared_ptr<const TensorSource> tensors;
};
/// Reads the manifest and the index, or without one the parts' headers. Throws InputError.
OpenCheckpoint open_checkpoint(const std::filesystem::path& folder);
OpenCheckpoint open_checkpoint(const std::filesystem::path& folder, const Manifest& manifest);

/// Whether the folder has a manifest, sound or not.
bool is_checkpoint(const std::filesystem::path& folder);

/// Reads every byte against the checksums. Throws InputError.
void verify_checkpoint(const std::filesystem::path& folder, const CheckFiles& check = check_files);

}  // namespace actorpp
