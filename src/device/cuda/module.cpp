#include <ATen/Context.h>

#include <map>
#include <mutex>

#include "device/cuda/gpu.hpp"
#include "device/cuda_module.hpp"

namespace actorpp::cuda {
namespace {

class Module final : public CudaModule {
 public:
  Device& gpu(int ordinal) override {
    const std::scoped_lock lock(mutex_);
    std::unique_ptr<Device>& gpu = gpus_[ordinal];
    if (!gpu) {
      at::globalContext().lazyInitDevice(at::kCUDA);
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
