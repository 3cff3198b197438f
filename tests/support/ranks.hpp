#pragma once

#include <memory>

#include "comm/device_setup.hpp"
#include "comm/transport.hpp"

// The environment's TRANSPORT picks what this test program's ranks talk through:
//   unset          `local` for one rank, else `mpi`
//   strict-nccl    NCCL's links, against a strict stand-in
//   strict-staged  that stand-in's tensors through host memory
//   nccl, staged   the same on real GPUs
namespace actorpp::testing {

/// All ranks call these.
std::unique_ptr<Transport> connect_ranks();
std::unique_ptr<Transport> connect_hosts();

/// Where `rank` keeps its tensors.
at::Device device_of_rank(int rank);
/// Both ways between every two ranks.
std::vector<Link> every_link(int ranks);

}  // namespace actorpp::testing
