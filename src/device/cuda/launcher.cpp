#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include <map>
#include <mutex>
#include <unordered_map>

#include "device/cuda/cubins.hpp"
#include "device/cuda/gpu.hpp"
#include "device/cuda_module.hpp"

namespace actorpp::cuda {
namespace {

const char* cubin_for(int capability) {
  const char* found = nullptr;
  for (const Cubin& each : cubins()) {
    if (each.capability / 10 == capability / 10 && each.capability <= capability)
      found = each.image;
  }
  return found;
}

class CudaLauncher final : public Launcher {
 public:
  bool has_kernels_for(int capability) const override { return cubin_for(capability) != nullptr; }
  bool has_block_scales(int capability) const override {
    return cublas_has_block_scales(capability);
  }

  void launch(at::Device device, const std::string& kernel, const LaunchShape& shape,
              void* arguments) override {
    const c10::cuda::CUDAGuard guard(device);
    const auto side = [&](int64_t size) { return c10::checked_convert<unsigned>(size, "a grid"); };
    const dim3 grid(side(shape.grid[0]), side(shape.grid[1]), side(shape.grid[2]));
    const dim3 block(side(shape.block[0]), side(shape.block[1]));
    C10_CUDA_CHECK(cudaLaunchKernel(find(device.index(), kernel), grid, block, &arguments, 0,
                                    c10::cuda::getCurrentCUDAStream()));
  }

  bool multiply(const Gemm& gemm) override { return multiply_with_cublas(gemm); }

 private:
#if CUDART_VERSION < 12080
  // Its runtime cannot load a cubin, so none is built.
  static const void* find(int /*ordinal*/, const std::string& /*name*/) { return nullptr; }
#else
  struct Library {
    cudaLibrary_t handle = nullptr;
    std::unordered_map<std::string, cudaKernel_t> kernels;
  };

  cudaKernel_t find(int ordinal, const std::string& name) {
    const std::scoped_lock lock(mutex_);
    Library& library = libraries_[ordinal];
    if (library.handle == nullptr) {
      const char* image = cubin_for(actorpp_cuda_module()->gpu(ordinal).compute_capability());
      C10_CUDA_CHECK(
          cudaLibraryLoadData(&library.handle, image, nullptr, nullptr, 0, nullptr, nullptr, 0));
    }
    cudaKernel_t& kernel = library.kernels[name];
    if (kernel == nullptr)
      C10_CUDA_CHECK(cudaLibraryGetKernel(&kernel, library.handle, name.c_str()));
    return kernel;
  }

  std::mutex mutex_;
  std::map<int, Library> libraries_;  // by GPU
#endif
};

}  // namespace

std::unique_ptr<Launcher> make_launcher() { return std::make_unique<CudaLauncher>(); }

}  // namespace actorpp::cuda
