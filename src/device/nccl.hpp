#pragma once

#include <span>
#include <string>

#include "device/device.hpp"

namespace actorpp {

/// The calls that we make of NCCL. A communicator has two ranks, and tensors go one way. It is
/// non-blocking, the only kind that NCCL can abort safely: `open`, `transfer` and `finalize` only
/// begin, and it takes no further call but `abort` until it is `ready`. Errors are thrown.
class Nccl {
 public:
  using Communicator = void*;
  enum class End : uint8_t { Sender, Receiver };

  virtual ~Nccl() = default;
  /// Of the library that is loaded, as 22809 for 2.28.9.
  virtual int version() = 0;
  virtual std::string unique_id() = 0;
  /// Binds to the device of the stream last entered. It is ready once the other end has opened.
  virtual Communicator open(const std::string& id, End end) = 0;
  /// Sends or receives contiguous tensors. Once it is ready, `stream` has a kernel that ends only
  /// when its match runs at the other end.
  virtual void transfer(Communicator communicator, End end, std::span<const at::Tensor> tensors,
                        Stream& stream) = 0;
  /// Throws what has gone wrong in the background.
  virtual bool ready(Communicator communicator) = 0;

  /// Both ends call these, once all its transfers have ended.
  virtual void finalize(Communicator communicator) = 0;
  virtual void destroy(Communicator communicator) = 0;
  /// Ends its kernels, and destroys it. It may hang, as when a peer has died.
  virtual void abort(Communicator communicator) = 0;
};

}  // namespace actorpp
