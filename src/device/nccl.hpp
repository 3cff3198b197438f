#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <span>
#include <string>
#include <utility>

#include "base/computed_list.hpp"
#include "base/range.hpp"
#include "device/device.hpp"

namespace actorpp {

/// The calls that we make of NCCL, on contiguous tensors. A communicator is non-blocking, the only
/// kind that NCCL can abort safely: a call only begins, and the communicator takes no further one
/// but `abort` until it is `ready`. By then the call's kernel is in `stream`. Errors are thrown.
class Nccl {
 public:
  using Communicator = void*;
  using Transfer = std::pair<int, at::Tensor>;  // with the peer's rank

  virtual ~Nccl() = default;

  /// Of the library that is loaded, as 22809 for 2.28.9.
  virtual int version() = 0;
  virtual std::string unique_id() = 0;

  /// Binds to the device of the stream last entered. It is ready once all ranks have opened.
  virtual Communicator open(const std::string& id, int rank, int size) = 0;

  /// `shards` are each rank's elements of the whole. An output may be its own place in the input.
  virtual void all_reduce(Communicator communicator, const at::Tensor& output,
                          const at::Tensor& input, bool maximum, Stream& stream) = 0;
  virtual void reduce_scatter(Communicator communicator, const at::Tensor& output,
                              const at::Tensor& input, const ComputedList<Range>& shards,
                              Stream& stream) = 0;
  virtual void all_gather(Communicator communicator, const at::Tensor& whole,
                          const ComputedList<Range>& shards, int rank, Stream& stream) = 0;
  virtual void send_receive(Communicator communicator, std::span<const Transfer> sends,
                            std::span<const Transfer> receives, Stream& stream) = 0;

  /// Throws what has gone wrong in the background.
  virtual bool ready(Communicator communicator) = 0;
  /// Ends its kernels, and destroys it. It may hang, as when a peer has died.
  virtual void abort(Communicator communicator) = 0;
};

}  // namespace actorpp
