#include "device/device.hpp"

#include <ATen/ops/empty.h>
#include <c10/util/ScopeExit.h>
#include <unistd.h>

#include <fstream>

#include "device/cuda_module.hpp"
#include "device/graph_pool.hpp"

namespace actorpp {
namespace {

thread_local GraphPool* capturing_pool = nullptr;

class CpuStream final : public Stream {
 public:
  at::Device device() const override { return at::kCPU; }
  void enter() override {}
  DeviceEventPtr record_event() override { return nullptr; }
  void await(const DeviceEventPtr& event) override {
    if (event) event->wait();
  }
  at::Tensor adopt(const at::Tensor& tensor) override { return tensor; }
};

class Cpu final : public Device {
 public:
  std::unique_ptr<Stream> make_stream(Priority /*priority*/) override {
    return std::make_unique<CpuStream>();
  }
  std::unique_ptr<GraphPool> make_graph_pool(Stream& /*stream*/) override { return nullptr; }
  DeviceEventPtr prefetch(std::span<at::Tensor> /*tensors*/, const DeviceEventPtr& ready) override {
    return ready;
  }
  at::Tensor host_buffer(int64_t elements, at::ScalarType type) override {
    return at::empty({elements}, type);
  }
  std::string identity() const override { return "cpu"; }
  int compute_capability() const override { return 0; }
  int64_t memory_bytes() const override { return sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE); }

  // getrusage would include the peak of the program that started this one.
  int64_t peak_memory_bytes() const override {
    std::ifstream status("/proc/self/status");
    int64_t kibibytes = 0;
    for (std::string word; status >> word;) {
      if (word == "VmHWM:" && status >> kibibytes) break;
    }
    return kibibytes * 1024;
  }

  ProfilerRange name_range(const std::string& /*name*/) override { return nullptr; }
  ProfilerRange capture_range() override { return nullptr; }
};

}  // namespace

Device& device_of(at::Device device) {
  static Cpu cpu;
  return device.is_cpu() ? cpu : cuda_module().gpu(device.index());
}

GraphPool::Work GraphPool::capture(const Work& work) {
  capturing_pool = this;
  const auto afterwards = c10::make_scope_exit([] { capturing_pool = nullptr; });
  return capture_kernels(work);
}

at::Tensor upload(const at::Tensor& tensor, at::Device device) {
  if (device.is_cpu()) return tensor;
  const auto copy = [&] {
    return tensor.pin_memory().to(tensor.options().device(device), /*non_blocking=*/true);
  };
  // A captured copy would read the pinned memory at each replay, long after it is freed.
  return capturing_pool != nullptr ? capturing_pool->constant(copy) : copy();
}

at::Tensor download(const at::Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  // LibTorch pins the result of a copy that does not block.
  return tensor.contiguous().to(tensor.options().device(at::kCPU), /*non_blocking=*/true);
}

at::Tensor download_now(const at::Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  return at::empty(tensor.sizes(), tensor.options().device(at::kCPU).pinned_memory(true))
      .copy_(tensor);
}

}  // namespace actorpp
