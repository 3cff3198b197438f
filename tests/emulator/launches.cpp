// Kernel launches and cuBLAS. A launch of LibTorch's runs nothing: it is checked, counted, and told
// to the operator that made it.
#include <cublasLt.h>

#include "tests/emulator/emulator.hpp"

namespace emulator {
namespace {

struct Configuration {
  dim3 grid;
  dim3 block;
  size_t shared_bytes = 0;
  cudaStream_t stream = nullptr;
};

thread_local Configuration pushed;
thread_local cudaStream_t cublas_stream = nullptr;

void launch(cudaStream_t stream) {
  count("launches");
  note_launch(stream);
}

// The limits are the device's properties.
cudaError_t launch_kernel(const Configuration& configuration, const void* function,
                          void** arguments) {
  const auto& [grid, block, shared_bytes, stream] = configuration;
  const unsigned threads = block.x * block.y * block.z;
  if (grid.x == 0 || grid.y == 0 || grid.z == 0 || grid.y > 65535 || grid.z > 65535 ||
      threads == 0 || threads > 1024 || shared_bytes > size_t{227} << 10) {
    return report(cudaErrorInvalidConfiguration);
  }
  const Kernel* own = own_kernel(function);
  if (own == nullptr) {
    launch(stream);
    return cudaSuccess;
  }
  if (threads > own->max_threads) return report(cudaErrorInvalidValue);
  Work work = own->bind(grid, block, *arguments);
  if (device_of(stream) != current_device()) fail(work.name + " launches on another GPU's stream");
  count("launches");
  enqueue(stream, std::move(work));
  return cudaSuccess;
}

}  // namespace

Operator*& current_operator() {
  thread_local Operator* inside = nullptr;
  return inside;
}

void note_launch(cudaStream_t stream) {
  const Operator* inside = current_operator();
  if (inside == nullptr || !inside->on_launch) {
    fail("a kernel that nothing emulates, in " + (inside ? inside->name : "no ATen operator"));
  }
  if (device_of(stream) != current_device())
    fail(inside->name + " launches on another GPU's stream");
  inside->on_launch(resolve(stream));
}

}  // namespace emulator

using namespace emulator;

extern "C" {

void** __cudaRegisterFatBinary(void* /*binary*/) { return nullptr; }

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes,
                                     cudaStream_t stream) {
  pushed = {grid, block, shared_bytes, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes,
                                       cudaStream_t* stream) {
  *grid = pushed.grid;
  *block = pushed.block;
  *shared_bytes = pushed.shared_bytes;
  *stream = pushed.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** kernel, const void* function) {
  *kernel = function;
  return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void* function, dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes, cudaStream_t stream) {
  return launch_kernel({grid, block, shared_bytes, stream}, function, arguments);
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                               size_t shared_bytes, cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared_bytes, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* function,
                                void** arguments) {
  return launch_kernel(
      {config->gridDim, config->blockDim, config->dynamicSmemBytes, config->stream}, function,
      arguments);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* found, const void* /*function*/) {
  *found = {};
  found->maxThreadsPerBlock = 1024;
  found->numRegs = 32;
  // CUB picks its code by this, which is one of the architectures that the torch wheel has.
  for (const int built : {75, 80, 86, 90, 100, 120}) {
    if (built <= capability()) found->ptxVersion = found->binaryVersion = built;
  }
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks,
                                                                   const void* /*function*/,
                                                                   int /*threads*/,
                                                                   size_t /*shared_bytes*/,
                                                                   unsigned /*flags*/) {
  *blocks = 2;
  return cudaSuccess;
}

cublasStatus_t cublasCreate_v2(cublasHandle_t* handle) {
  *handle = reinterpret_cast<cublasHandle_t>(new char);  // LibTorch keeps a workspace for each
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream_v2(cublasHandle_t /*handle*/, cudaStream_t stream) {
  cublas_stream = stream;
  return CUBLAS_STATUS_SUCCESS;
}

}  // extern "C"

STUB(__cudaRegisterFatBinaryEnd)
STUB(__cudaUnregisterFatBinary)
STUB(__cudaRegisterFunction)
STUB(__cudaRegisterVar)
STUB(cudaFuncSetAttribute)

#define PRODUCT(name) STUB(name, launch(cublas_stream))
PRODUCT(cublasSgemm_v2)
PRODUCT(cublasDgemm_v2)
PRODUCT(cublasSgemmEx)
PRODUCT(cublasGemmEx)
PRODUCT(cublasSgemmStridedBatched)
PRODUCT(cublasDgemmStridedBatched)
PRODUCT(cublasGemmStridedBatchedEx)
PRODUCT(cublasSgemv_v2)
PRODUCT(cublasDgemv_v2)
PRODUCT(cublasSdot_v2)
PRODUCT(cublasDdot_v2)
PRODUCT(cublasDotEx)
PRODUCT(cublasStrsm_v2)
PRODUCT(cublasStrsmBatched)

STUB(cublasDestroy_v2)
STUB(cublasSetWorkspace_v2)
STUB(cublasSetMathMode)
STUB(cublasGetMathMode)
STUB(cublasSetPointerMode_v2)
STUB(cublasGetPointerMode_v2)
