#pragma once

#include <filesystem>
#include <string>

// The files that come with the library. Each is looked for beside the binary that it is linked
// into, then where an installation that holds the program has it. Failing that, a program in our
// build folder gets the build's, and any other the installed one. The result need not exist.
namespace actorpp::site {

/// ACTORPP_DATA_SCRIPT overrides it.
std::filesystem::path data_script();

/// ACTORPP_CUDA_MODULE overrides it.
std::filesystem::path cuda_module();

std::filesystem::path topology_schema();

/// ACTORPP_PYTHON; or else that of the environment that the build used.
std::string python();

}  // namespace actorpp::site
