#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "actorpp/topology.hpp"
#include "protocol/supervisor_machine.hpp"
#include "spec/model_spec.hpp"
#include "store/checkpoint.hpp"

// What running again in a used folder may do. All throw InputError, and change nothing on disk.
namespace actorpp {

inline constexpr std::string_view allow_changes_hint = "set RuntimeOptions::allow_changes, ";
inline constexpr std::string_view overwrite_hint = "set RuntimeOptions::overwrite to start again, ";

/// A setting that differs from the run's.
struct Change {
  std::string key;
  std::string from;
  std::string to;
};

void require_same_config(const ModelSpec& model, const std::string& stored_config_json,
                         const std::filesystem::path& where);
void require_same_model_keys(const Topology& topology, const Topology& stored,
                             const std::filesystem::path& where);

/// The changes since the checkpoint that affect training. They are refused unless `allowed`.
std::vector<Change> changes_since(const CheckpointState& stored, const Topology& topology,
                                  const std::string& data_fingerprint, bool allowed);

/// The values of the keys that shape the model or affect training, apart from the data's files.
std::string training_settings(const Topology& topology);

/// Where a run goes on from.
protocol::Progress resume_point(const Topology& topology, const CheckpointState& stored,
                                const std::string& eval_fingerprint, bool allow_changes);

/// For a folder with a checkpoint. The step at which its run finished, if nothing is left to train
/// or export.
std::optional<int64_t> finished_step(const Topology& topology, const protocol::Progress& saved);

/// For a folder with no checkpoint. The step at which this run finished; empty if it may start from
/// its first step, because the folder holds no result.
std::optional<int64_t> finished_without_checkpoint(const Topology& topology, bool allow_changes);

}  // namespace actorpp
