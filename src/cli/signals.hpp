#pragma once

namespace actorpp::cli {

/// From here on SIGTERM, SIGINT and SIGUSR1 ask for a stop, and a second SIGINT ends the process.
/// Call it after MPI_Init, which sets its own handler for SIGUSR1.
void catch_stop_signals();
bool stop_signalled();

}  // namespace actorpp::cli
