#pragma once

#include <string>
#include <string_view>

// What the program does when it meets a limit of the process, such as `ulimit -v`. Libraries would
// hang or crash there.
namespace actorpp::cli {

/// As early as possible: it concerns the threads that start later, and uncaught exceptions.
void prepare_for_limits();

/// Prints the error with the limits, and exits. It takes no memory.
[[noreturn]] void end_at_limit(std::string_view what, std::string_view cause,
                               std::string_view advice);

/// A line to append to a failure's text if the process's memory is limited, and otherwise empty.
std::string memory_limit_note();

/// Calls `start`. If that exits, as MPI does when it cannot start, the limits are named.
void name_limits_on_exit(void (*start)());

}  // namespace actorpp::cli
