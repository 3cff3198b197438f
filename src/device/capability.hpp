#pragma once

#include <dlfcn.h>

#include <optional>

namespace actorpp {

/// A GPU's compute capability, as 89 for 8.9, from the driver that `count_gpus` has started. Empty
/// if it does not say.
inline std::optional<int> compute_capability(int ordinal) {
  constexpr int major_attribute = 75;  // as in cuda.h
  constexpr int minor_attribute = 76;
  void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  if (driver == nullptr) return std::nullopt;
  auto* const find = reinterpret_cast<int (*)(int*, int)>(dlsym(driver, "cuDeviceGet"));
  auto* const ask =
      reinterpret_cast<int (*)(int*, int, int)>(dlsym(driver, "cuDeviceGetAttribute"));
  int device = 0;
  int major = 0;
  int minor = 0;
  if (find == nullptr || ask == nullptr || find(&device, ordinal) != 0 ||
      ask(&major, major_attribute, device) != 0 || ask(&minor, minor_attribute, device) != 0) {
    return std::nullopt;
  }
  return major * 10 + minor;
}

}  // namespace actorpp
