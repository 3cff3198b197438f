#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>

namespace actorpp {

/// A private memory pool, and the CUDA graphs that one stream replays over it. A graph reuses the
/// memory that earlier ones freed, so they must be replayed in the order of their capture.
class GraphPool {
 public:
  using Work = std::function<void()>;

  virtual ~GraphPool() = default;

  /// Returns what replays the kernels that `work` launches, none of which has run yet. What `work`
  /// allocates is in the pool. What it uploads is uploaded once, and must not be written to.
  Work capture(const Work& work);
  /// A copy in the pool, as a graph's static input.
  virtual at::Tensor copy(const at::Tensor& tensor) = 0;
  /// Gives the memory back. Every graph and tensor has been dropped, and every replay has ended.
  virtual void clear() = 0;
  /// False if the environment chooses an allocator that has no private pools.
  virtual bool available() const = 0;
  /// Of the whole GPU, and not counting the allocator's cache.
  virtual int64_t free_bytes() const = 0;

 private:
  friend at::Tensor upload(const at::Tensor& tensor, at::Device device);

  virtual Work capture_kernels(const Work& work) = 0;
  /// Runs `make` outside the capture that is under way, and keeps its result until `clear`.
  virtual at::Tensor constant(const std::function<at::Tensor()>& make) = 0;
};

}  // namespace actorpp
