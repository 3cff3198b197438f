#pragma once

#include <iostream>
#include <string>

namespace actorpp::cli {

/// A line beside the command's output, so on standard error. One write keeps it whole under mpirun.
inline void say(const std::string& line) { std::cerr << "actorpp: " + line + "\n" << std::flush; }

inline void say_error(const std::string& text) { say("error: " + text); }

}  // namespace actorpp::cli
