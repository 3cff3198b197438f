#pragma once

#include <string>

namespace actorpp::cli {

/// Our version, then a line for each library.
std::string version_text();

}  // namespace actorpp::cli
