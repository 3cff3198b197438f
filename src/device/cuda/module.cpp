#include <ATen/Context.h>
#include <dlfcn.h>

#include <map>
#include <mutex>
#include <string>

#include "device/cuda/gpu.hpp"
#include "device/cuda_module.hpp"

namespace actorpp::cuda {
namespace {

// cuDNN compiles its attention with NVRTC, and both open their libraries by name alone. A wheel's
// folder is on this module's search path but not on theirs. If this fails, cuDNN's check says so.
void load_nvrtc() {
  const std::string major = std::to_string(CUDART_VERSION / 1000);
  const std::string minor = std::to_string(CUDART_VERSION % 1000 / 10);
  dlopen(("libnvrtc-builtins.so." + major + "." + minor).c_str(), RTLD_NOW);
  dlopen(("libnvrtc.so." + major).c_str(), RTLD_NOW);
}

class Module final : public CudaModule {
 public:
  Device& gpu(int ordinal) override {
    const std::scoped_lock lock(mutex_);
    std::unique_ptr<Device>& gpu = gpus_[ordinal];
    if (!gpu) {
      at::globalContext().lazyInitDevice(at::kCUDA);
      load_nvrtc();
      gpu = make_gpu(ordinal);
    }
    return *gpu;
  }
  Nccl& nccl() override { return *nccl_; }
  Launcher& launcher() override { return *launcher_; }

 private:
  std::mutex mutex_;
  std::map<int, std::unique_ptr<Device>> gpus_;
  std::unique_ptr<Nccl> nccl_ = make_nccl();
  std::unique_ptr<Launcher> launcher_ = make_launcher();
};

}  // namespace
}  // namespace actorpp::cuda

actorpp::CudaModule* actorpp_cuda_module() {
  static actorpp::cuda::Module module;
  return &module;
}
