// This calls CUDA itself, because at::cuda::CUDAGraph registers each graph with the GPU's one
// random generator, which two workers on that GPU would then change with no lock.
#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/env.h>

#include <array>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "device/cuda/gpu.hpp"

namespace actorpp::cuda {
namespace {

namespace allocator = c10::cuda::CUDACachingAllocator;

using CapturedGraph = std::unique_ptr<CUgraph_st, decltype(&cudaGraphDestroy)>;

// Thread-local, because other threads query events and allocate meanwhile.
CapturedGraph capture_on(cudaStream_t stream, const GraphPool::Work& work) {
  C10_CUDA_CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
  cudaGraph_t graph = nullptr;
  try {
    work();
  } catch (...) {
    if (cudaStreamEndCapture(stream, &graph) == cudaSuccess) cudaGraphDestroy(graph);
    cudaGetLastError();  // the exception says more
    throw;
  }
  C10_CUDA_CHECK(cudaStreamEndCapture(stream, &graph));
  return {graph, &cudaGraphDestroy};
}

// The capture has a stream of its own, because any thread that frees a tensor may record an event
// on the worker's.
class CudaGraphPool final : public GraphPool {
 public:
  CudaGraphPool(c10::cuda::CUDAStream replaying, c10::cuda::CUDAStream capturing)
      : ordinal_(replaying.device_index()), replaying_(replaying), capturing_(capturing) {}
  CudaGraphPool(const CudaGraphPool&) = delete;
  CudaGraphPool& operator=(const CudaGraphPool&) = delete;
  ~CudaGraphPool() override {
    if (id_) allocator::releasePool(ordinal_, *id_);
  }

  at::Tensor copy(const at::Tensor& tensor) override {
    at::Tensor copied;
    allocate_in_pool(replaying_, [&] { copied = tensor.clone(); });
    return copied;
  }

  void clear() override {
    constants_.clear();
    if (!id_) return;
    const c10::MempoolId_t id = *std::exchange(id_, std::nullopt);
    const std::scoped_lock lock(capture_mutex(ordinal_));
    allocator::releasePool(ordinal_, id);
    allocator::emptyCache(id);
  }

  bool available() const override {
    return allocator::name() == "native" &&
           c10::utils::check_env("PYTORCH_NO_CUDA_MEMORY_CACHING") != true;
  }
  int64_t free_bytes() const override {
    return static_cast<int64_t>(allocator::get()->getMemoryInfo(ordinal_).first);
  }

 private:
  Work capture_kernels(const Work& work) override {
    CapturedGraph graph(nullptr, &cudaGraphDestroy);
    allocate_in_pool(capturing_, [&] { graph = capture_on(capturing_, work); });
    size_t nodes = 0;
    C10_CUDA_CHECK(cudaGraphGetNodes(graph.get(), nullptr, &nodes));
    if (nodes == 0) return [] {};
    cudaGraphExec_t made = nullptr;
    C10_CUDA_CHECK(cudaGraphInstantiateWithFlags(&made, graph.get(), 0));
    return [executable = std::shared_ptr<CUgraphExec_st>(made, &cudaGraphExecDestroy),
            stream = replaying_.stream()] {
      C10_CUDA_CHECK(cudaGraphLaunch(executable.get(), stream));
    };
  }

  // The allocators query events and take memory, which only this mode allows during a capture.
  at::Tensor constant(const std::function<at::Tensor()>& make) override {
    const c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);
    const c10::cuda::CUDAStreamGuard guard(replaying_);
    return constants_.emplace_back(make());
  }

  void allocate_in_pool(c10::cuda::CUDAStream stream, const Work& work) {
    const c10::MempoolId_t id = id_ ? *id_ : open();
    const c10::cuda::CUDAStreamGuard guard(stream);
    const std::scoped_lock lock(capture_mutex(ordinal_));
    allocator::beginAllocateToPool(
        ordinal_, id, [own = stream.stream()](cudaStream_t used) { return used == own; });
    const auto afterwards = c10::make_scope_exit([&] {
      allocator::endAllocateToPool(ordinal_, id);
      allocator::releasePool(ordinal_, id);  // each beginning counts as a use
    });
    work();
  }

  c10::MempoolId_t open() {
    // LibTorch keeps cuBLAS's workspaces for each stream for ever, so they must not be in the pool.
    const c10::cuda::CUDAStreamGuard guard(capturing_);
    at::cuda::getCurrentCUDABlasHandle();
    at::cuda::getCUDABlasLtWorkspace();
    const c10::MempoolId_t id = at::cuda::graph_pool_handle();
    allocator::createOrIncrefPool(ordinal_, id);
    return id_.emplace(id);
  }

  c10::DeviceIndex ordinal_;
  c10::cuda::CUDAStream replaying_;
  c10::cuda::CUDAStream capturing_;
  std::optional<c10::MempoolId_t> id_;
  std::vector<at::Tensor> constants_;
};

}  // namespace

std::mutex& capture_mutex(c10::DeviceIndex ordinal) {
  static std::array<std::mutex, C10_COMPILE_TIME_MAX_GPUS> by_gpu;
  return by_gpu.at(ordinal);
}

std::unique_ptr<GraphPool> make_graph_pool(c10::cuda::CUDAStream replaying,
                                           c10::cuda::CUDAStream capturing) {
  return std::make_unique<CudaGraphPool>(replaying, capturing);
}

}  // namespace actorpp::cuda
