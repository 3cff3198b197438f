#pragma once

#include <vector>

namespace actorpp::cuda {

/// The machine code of all our kernels, for one compute capability and its later minor versions.
struct Cubin {
  int capability = 0;
  const char* image = nullptr;
};

/// By rising capability. scripts/compile_kernels.py writes the definition.
std::vector<Cubin> cubins();

}  // namespace actorpp::cuda
