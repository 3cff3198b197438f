#pragma once

#include <memory>

#include "comm/device_setup.hpp"
#include "comm/transport.hpp"

// The environment's TRANSPORT picks what this test program's ranks talk through:
//   unset   `local` for one rank, else `mpi`
//   nccl    tensors on GPUs, real or emulated, over NCCL's links
//   staged  those tensors through host memory
namespace actorpp::testing {

bool uses_nccl();

/// All ranks call these.
std::unique_ptr<Transport> connect_ranks();
std::unique_ptr<Transport> connect_hosts();

/// Where `rank` keeps its tensors.
at::Device device_of_rank(int rank);
/// Both ways between every two ranks.
std::vector<Link> every_link(int ranks);

}  // namespace actorpp::testing
