#pragma once

#include <cstddef>
#include <optional>
#include <string>

#include "device/device.hpp"

namespace actorpp {

/// The calls that we make of NCCL, so that a test can stand in for it. A communicator has two
/// ranks, and tensors go one way. Errors are thrown.
class Nccl {
 public:
  using Communicator = void*;
  enum class End : uint8_t { Sender, Receiver };

  virtual ~Nccl() = default;
  virtual std::string unique_id() = 0;
  /// Binds to the device of the stream last entered, and blocks until the other end calls it too.
  virtual Communicator open(const std::string& id, End end) = 0;

  /// These queue a kernel that ends only when its match runs at the other end. A communicator's
  /// first also blocks the calling thread, until the other end makes its first.
  virtual void send(Communicator communicator, const void* data, size_t bytes, Stream& stream) = 0;
  virtual void receive(Communicator communicator, void* data, size_t bytes, Stream& stream) = 0;

  /// What has gone wrong in the background. Only this call may overlap the others.
  virtual std::optional<std::string> error(Communicator communicator) = 0;
  /// Ends its kernels. It may hang, as when a peer has died.
  virtual void abort(Communicator communicator) = 0;
  /// Both ends call it, once all its transfers have ended.
  virtual void close(Communicator communicator) = 0;
};

}  // namespace actorpp
