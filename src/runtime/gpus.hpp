#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "plan/resolve/gpu_places.hpp"
#include "program/groups.hpp"
#include "runtime/session.hpp"

// Finding the job's GPUs and joining them. All ranks call each of these.
namespace actorpp {

/// Resolves `device = "auto"`, and refuses what the machines cannot give. Empty on the CPU.
/// Only the first rank's list has entries.
std::optional<std::vector<RankGpus>> find_gpus(const Session& session, Topology& topology);

struct OpenGpus {
  Backend backend = Backend::Messages;
  int64_t memory_bytes = 0;  // this rank's least share of any one's
  bool cuda_graphs = false;
  int64_t smallest_bytes = 0;           // of the job's GPUs
  std::vector<std::string> identities;  // by worker, on the first rank
};
/// Gives the layout each worker's GPU on its own node. `ranks` is find_gpus's answer.
void assign_gpus(const Session& session, const Topology& topology,
                 const std::vector<RankGpus>& ranks, Layout& layout);

/// Sets up this rank's GPUs, and makes the session's transport carry their tensors.
OpenGpus open_gpus(Session& session, const Topology& topology, const Placement& placement);

}  // namespace actorpp
