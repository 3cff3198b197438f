#pragma once

#include <atomic>

namespace actorpp::cli {

/// From here on SIGTERM, SIGINT and SIGUSR1 ask for a stop, and a second SIGINT ends the process.
/// Call it after MPI_Init, which sets its own handler for SIGUSR1.
void catch_stop_signals();
const std::atomic<bool>& stop_signalled();

/// For the start of a run, in which the other two signals may still end the process: MPICH's own
/// handler would swallow a SIGUSR1. It also makes a file-size limit an error instead of a crash.
void catch_early_signals();

/// Call it just before exiting after a signal, or MPICH's mpirun may report 0 for the job.
void keep_exit_status();

}  // namespace actorpp::cli
