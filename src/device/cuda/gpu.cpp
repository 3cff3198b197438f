#include "device/cuda/gpu.hpp"

#include <ATen/ops/from_blob.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAEvent.h>
#include <c10/cuda/CUDAGuard.h>
#include <nvtx3/nvToolsExt.h>

#include <algorithm>
#include <map>
#include <mutex>

// The runtime has these, but the wheel lacks their header.
extern "C" cudaError_t cudaProfilerStart();  // NOLINT(readability-identifier-naming)
extern "C" cudaError_t cudaProfilerStop();   // NOLINT(readability-identifier-naming)

namespace actorpp::cuda {
namespace {

using c10::cuda::CUDAGuard;
using c10::cuda::CUDAStream;

// Every call names its device first: on a thread that has not, CUDA would set up GPU 0.
class GpuEvent final : public DeviceEvent {
 public:
  explicit GpuEvent(const CUDAStream& stream) { event_.record(stream); }
  cudaEvent_t handle() const { return event_.event(); }

  bool reached() const override {
    const CUDAGuard guard(event_.device_index());
    return event_.query();
  }
  void wait() const override {
    const CUDAGuard guard(event_.device_index());
    event_.synchronize();
  }
  double seconds_since(const DeviceEvent& earlier) const override {
    const CUDAGuard guard(event_.device_index());
    return 1e-3 * dynamic_cast<const GpuEvent&>(earlier).event_.elapsed_time(event_);
  }

 private:
  c10::cuda::CUDAEvent event_{cudaEventBlockingSync};
};

class GpuStream final : public Stream {
 public:
  explicit GpuStream(CUDAStream stream) : stream_(stream) {}
  cudaStream_t handle() const { return stream_.stream(); }

  at::Device device() const override { return stream_.device(); }
  void enter() override {
    c10::cuda::set_device(stream_.device_index());
    c10::cuda::setCurrentCUDAStream(stream_);
  }
  DeviceEventPtr record_event() override { return std::make_shared<GpuEvent>(stream_); }
  void await(const DeviceEventPtr& event) override {
    if (!event) return;
    const CUDAGuard guard(stream_.device_index());
    C10_CUDA_CHECK(cudaStreamWaitEvent(handle(), dynamic_cast<const GpuEvent&>(*event).handle()));
  }
  // A copy between GPUs runs on the source, and LibTorch makes this stream wait for it.
  at::Tensor adopt(const at::Tensor& tensor) override {
    if (tensor.is_cpu()) return tensor;
    {
      const std::scoped_lock lock(capture_mutex(tensor.device().index()));
      c10::cuda::CUDACachingAllocator::recordStream(tensor.storage().data_ptr(), stream_);
    }
    return tensor.to(tensor.options().device(stream_.device()), /*non_blocking=*/true);
  }

 private:
  CUDAStream stream_;
};

// Not from LibTorch's pool, which hands out the same 32 again and again. It is never destroyed,
// because the allocator records events on it whenever a tensor that it used is freed.
CUDAStream new_stream(c10::DeviceIndex ordinal, Device::Priority priority) {
  const CUDAGuard guard(ordinal);
  int lowest = 0;
  int highest = 0;
  C10_CUDA_CHECK(cudaDeviceGetStreamPriorityRange(&lowest, &highest));
  cudaStream_t stream = nullptr;
  C10_CUDA_CHECK(cudaStreamCreateWithPriority(
      &stream, cudaStreamNonBlocking, priority == Device::Priority::Transfer ? highest : lowest));
  return c10::cuda::getStreamFromExternal(stream, ordinal);
}

/// The profiler is the process's, whichever GPUs its workers use.
Device::ProfilerRange shared_capture() {
  static std::mutex mutex;
  static int users = 0;
  const std::scoped_lock lock(mutex);
  if (users++ == 0) C10_CUDA_CHECK_WARN(cudaProfilerStart());
  return {&users, [](void* /*users*/) {
            const std::scoped_lock held(mutex);
            if (--users == 0) C10_CUDA_CHECK_WARN(cudaProfilerStop());
          }};
}

class Gpu final : public Device {
 public:
  explicit Gpu(int ordinal) : ordinal_(static_cast<c10::DeviceIndex>(ordinal)) {
    // Makes the context, so that a GPU that is full or taken fails here.
    c10::cuda::set_device(ordinal_);
    C10_CUDA_CHECK(cudaFree(nullptr));
    C10_CUDA_CHECK(cudaGetDeviceProperties(&properties_, ordinal));
    // Otherwise the first kernel would fail, for want of an image.
    TORCH_CHECK(CUDART_VERSION < 13000 || Gpu::compute_capability() >= 75,
                "It has compute capability ", properties_.major, ".", properties_.minor,
                ", which CUDA 13 has dropped; build with a LibTorch for CUDA 12.6");
  }

  std::unique_ptr<Stream> make_stream(Priority priority) override {
    return std::make_unique<GpuStream>(new_stream(ordinal_, priority));
  }
  std::unique_ptr<GraphPool> make_graph_pool(Stream& stream) override {
    return cuda::make_graph_pool(c10::cuda::getStreamFromExternal(handle_of(stream), ordinal_),
                                 new_stream(ordinal_, Priority::Compute));
  }

  // LibTorch copies on the source's current stream, between events on the destination's.
  DeviceEventPtr prefetch(std::span<at::Tensor> tensors, const DeviceEventPtr& ready) override {
    const std::scoped_lock lock(prefetching_);
    const c10::DeviceIndex source = tensors.front().device().index();
    std::vector<CUDAStream>& streams = copy_streams_[source];
    if (streams.empty())
      streams = {new_stream(source, Priority::Transfer), new_stream(ordinal_, Priority::Transfer)};
    const c10::cuda::CUDAMultiStreamGuard guard(streams);
    for (const CUDAStream& stream : streams) GpuStream(stream).await(ready);
    GpuStream destination(streams.back());
    for (at::Tensor& tensor : tensors) tensor = destination.adopt(tensor);
    return destination.record_event();
  }

  // LibTorch's pinned allocator would round the size up to a power of two.
  at::Tensor host_buffer(int64_t elements, at::ScalarType type) override {
    const CUDAGuard guard(ordinal_);
    void* data = nullptr;
    const size_t bytes = std::max<size_t>(1, elements * c10::elementSize(type));
    const cudaError_t status = cudaHostAlloc(&data, bytes, cudaHostAllocPortable);
    TORCH_CHECK(status == cudaSuccess, "cannot pin ", bytes, " more bytes of host memory (",
                cudaGetErrorString(status), "); offload less, or run fewer ranks on a node");
    const auto release = [ordinal = ordinal_](void* pinned) {
      const CUDAGuard on_device(ordinal);
      C10_CUDA_CHECK_WARN(cudaFreeHost(pinned));
    };
    return at::from_blob(data, {elements}, release, type);
  }

  std::string identity() const override {
    return {properties_.uuid.bytes, sizeof properties_.uuid.bytes};
  }
  int compute_capability() const override { return 10 * properties_.major + properties_.minor; }
  int64_t memory_bytes() const override { return static_cast<int64_t>(properties_.totalGlobalMem); }
  int64_t peak_memory_bytes() const override {
    constexpr auto all_pools = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);
    return c10::cuda::CUDACachingAllocator::getDeviceStats(ordinal_)
        .allocated_bytes[all_pools]
        .peak;
  }

  ProfilerRange name_range(const std::string& name) override {
    nvtxRangePushA(name.c_str());
    return {this, [](void* /*gpu*/) { nvtxRangePop(); }};
  }
  ProfilerRange capture_range() override { return shared_capture(); }

 private:
  c10::DeviceIndex ordinal_;
  cudaDeviceProp properties_{};
  std::mutex prefetching_;
  std::map<int, std::vector<CUDAStream>> copy_streams_;  // by source: one there, and one here
};

}  // namespace

std::unique_ptr<Device> make_gpu(int ordinal) { return std::make_unique<Gpu>(ordinal); }

cudaStream_t handle_of(Stream& stream) { return dynamic_cast<GpuStream&>(stream).handle(); }

}  // namespace actorpp::cuda
