#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <span>
#include <string>

// What differs between the CPU and a GPU, apart from the operations. A GPU does its work some time
// after it is asked to; the CPU does it at once, so that there most of these calls do nothing.
namespace actorpp {

class GraphPool;

class DeviceEvent {
 public:
  virtual ~DeviceEvent() = default;
  virtual bool reached() const = 0;
  /// Sleeps until it is reached.
  virtual void wait() const = 0;
  /// Both have been reached, on one device.
  virtual double seconds_since(const DeviceEvent& earlier) const = 0;
};

/// A point in a stream's work. Null if it was reached as it was made.
using DeviceEventPtr = std::shared_ptr<const DeviceEvent>;

inline bool reached(const DeviceEventPtr& event) { return !event || event->reached(); }

/// Work that a device does in order. One thread at a time uses it.
class Stream {
 public:
  virtual ~Stream() = default;
  virtual at::Device device() const = 0;
  /// From now on this thread's tensor operations go to this stream.
  virtual void enter() = 0;
  virtual DeviceEventPtr record_event() = 0;
  /// Later work waits for `event`; the calling thread need not.
  virtual void await(const DeviceEventPtr& event) = 0;
  /// Another stream's tensor, on this device, and safe to drop while work here still uses it.
  /// Host tensors stay as they are. Enter the stream and await the tensor first.
  virtual at::Tensor adopt(const at::Tensor& tensor) = 0;

  /// Sleeps until all work so far is done.
  void finish() {
    if (const DeviceEventPtr end = record_event()) end->wait();
  }
};

/// Safe to share among threads.
class Device {
 public:
  enum class Priority : uint8_t { Compute, Transfer };
  /// A range on a profiler's time line ends when this is dropped.
  using ProfilerRange = std::shared_ptr<void>;

  virtual ~Device() = default;
  virtual std::unique_ptr<Stream> make_stream(Priority priority) = 0;
  /// For one of its streams, which must outlive the pool. Null on the CPU.
  virtual std::unique_ptr<GraphPool> make_graph_pool(Stream& stream) = 0;

  /// Starts copying `tensors`, of another GPU of this process, to this one once `ready` is reached.
  /// It replaces them by their copies, and returns when those are written.
  virtual DeviceEventPtr prefetch(std::span<at::Tensor> tensors, const DeviceEventPtr& ready) = 0;
  /// Flat host memory of just this size, pinned for a GPU. Allocating and freeing it are slow, and
  /// no copy may be in flight when it is freed, so it is for buffers that last.
  virtual at::Tensor host_buffer(int64_t elements, at::ScalarType type) = 0;

  /// The same in every process that uses this device.
  virtual std::string identity() const = 0;
  /// As 89 for 8.9, and 0 for the CPU.
  virtual int compute_capability() const = 0;
  virtual int64_t memory_bytes() const = 0;
  /// This process's.
  virtual int64_t peak_memory_bytes() const = 0;

  /// Names what this thread does; drop it on this thread.
  virtual ProfilerRange name_range(const std::string& name) = 0;
  /// Asks a profiler to record, for as long as any thread holds such a range.
  virtual ProfilerRange capture_range() = 0;
};

/// Lives as long as the process. The first GPU loads the CUDA module.
Device& device_of(at::Device device);

/// Copies in the current stream, through pinned memory, so that neither waits. On the CPU they
/// return the tensor itself. Read what `download` returns once the stream has got that far.
at::Tensor upload(const at::Tensor& tensor, at::Device device);
at::Tensor download(const at::Tensor& tensor);
/// The same, and waits for the copy.
at::Tensor download_now(const at::Tensor& tensor);

}  // namespace actorpp
