#pragma once

#include <functional>
#include <optional>
#include <string>

#include "actorpp/mpi.hpp"

// The program as a client of the library: it starts and ends MPI, prints errors, and aborts.
namespace actorpp::cli {

/// The variables that NCCL and the allocator need, unless the user has set them.
void set_gpu_environment();

/// Calls `load`, starts MPI, runs `command`, and ends MPI. Returns the exit status. An error is
/// printed once. `prepare` may change or refuse the topology, on any rank. A `spare` starts MPI
/// first, and the rest once its first rank has read a line from standard input.
int in_session(const std::function<Topology()>& load, const std::function<void(Topology&)>& prepare,
               const std::function<int(const Topology&)>& command, bool spare = false);

/// A runtime on all ranks, which prints as the program does.
Runtime open_runtime(const Topology& topology, RuntimeOptions options);

/// How many ranks mpirun says that it started, if several.
std::optional<int> launched_ranks();

/// Prints a bad command line once, however many ranks were started with it.
int refuse_command_line(const std::string& text);

}  // namespace actorpp::cli
