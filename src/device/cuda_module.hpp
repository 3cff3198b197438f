#pragma once

#include "device/device.hpp"
#include "device/launcher.hpp"
#include "device/nccl.hpp"

namespace actorpp {

/// All that links CUDA and NCCL. It is a library of its own, loaded when wanted, because loading
/// those takes a second and hundreds of megabytes.
class CudaModule {
 public:
  virtual ~CudaModule() = default;
  virtual Device& gpu(int ordinal) = 0;
  virtual Nccl& nccl() = 0;
  virtual Launcher& launcher() = 0;
};

/// The GPUs that this process may use, from the driver alone. With none, `why_none` says why.
struct GpuCount {
  int count = 0;
  std::string why_none;
  bool unusable = false;  // there are some, but not for this build
};
GpuCount count_gpus();

/// Loads it once, from beside the program or from ACTORPP_CUDA_MODULE. Throws InputError if that
/// cannot be done.
CudaModule& cuda_module();

}  // namespace actorpp

/// A program defines this if it opens its GPUs before any other use of LibTorch. The module is then
/// not loaded at its start.
extern "C" [[gnu::weak]] const bool actorpp_loads_cuda_on_demand;

/// The one name that the module exports.
extern "C" [[gnu::visibility("default")]] actorpp::CudaModule* actorpp_cuda_module();
