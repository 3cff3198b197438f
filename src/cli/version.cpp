#include "cli/version.hpp"

#include <fmt/format.h>
#include <mpi.h>

#include <array>
#include <sstream>

#include "cli/built_with.hpp"

namespace actorpp::cli {
namespace {

/// CAF and NCCL both write 2.28.9 as 22809.
std::string dotted(int code) {
  return fmt::format("{}.{}.{}", code / 10000, code / 100 % 100, code % 100);
}

/// The name and number at the start of what the loaded library says of itself.
std::string mpi_version() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> whole{};
  int length = 0;
  MPI_Get_library_version(whole.data(), &length);
  const std::string text = whole.data();
  std::istringstream words(text.substr(0, text.find_first_of(",\n")));
  std::string version;
  for (std::string word; words >> word;) {
    if (word != "Version:") version += (version.empty() ? "" : " ") + word;
  }
  return version;
}

}  // namespace

std::string version_text() {
  return fmt::format("actorpp {}\nLibTorch {}\nCAF {}\nMPI {}\nNCCL {}", ACTORPP_VERSION,
                     ACTORPP_LIBTORCH_VERSION, dotted(ACTORPP_CAF_VERSION), mpi_version(),
                     ACTORPP_NCCL_VERSION == 0 ? "none: this build runs only on the CPU"
                                               : dotted(ACTORPP_NCCL_VERSION));
}

}  // namespace actorpp::cli
