#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "actorpp/topology.hpp"
#include "protocol/supervisor_machine.hpp"
#include "spec/model_spec.hpp"
#include "store/checkpoint.hpp"

// What running again in a used folder may do. All throw InputError, and change nothing on disk.
namespace actorpp {

inline constexpr std::string_view allow_changes_hint = "set RuntimeOptions::allow_changes, ";

void require_same_model(const Topology& topology, const ModelSpec& model,
                        const CheckpointState& stored, const std::filesystem::path& where);

/// For weights that come with a topology and no config of their own.
void require_same_model_keys(const Topology& topology, const Topology& stored,
                             const std::filesystem::path& where);

/// Where a run goes on from, if the topology still describes the checkpoint's run.
protocol::Progress resume_point(const Topology& topology, const std::string& data_fingerprint,
                                const CheckpointState& stored, bool allow_changes);

/// For a folder with a checkpoint. The step at which its run finished, if nothing is left to train
/// or export.
std::optional<int64_t> finished_step(const Topology& topology, int64_t checkpoint_step);

/// For a folder with no checkpoint. True if it holds this run, finished; false if the run may
/// start from its first step, because the folder holds no result.
bool finished_without_checkpoint(const Topology& topology, bool allow_changes);

}  // namespace actorpp
