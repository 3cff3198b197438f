#pragma once

#include <chrono>
#include <functional>
#include <string>
#include <vector>

#include "actorpp/values.hpp"
#include "device/device.hpp"

namespace actorpp {

struct Parcel {
  std::string header;
  Values values;
  Mark ready;                         // the device has written the values
  at::Device destination = at::kCPU;  // the receiver's, for the values that are on a device
};

/// How the ranks of a job reach each other. Safe to share among threads, and no wait spins.
class Transport {
 public:
  using Listener = std::function<void(Parcel)>;

  virtual ~Transport() = default;
  virtual int rank() const = 0;
  virtual int ranks() const = 0;

  /// Returns at once, and owns the tensors until they have left. Parcels to one rank keep their
  /// order.
  virtual void send(int rank, Parcel parcel) = 0;
  /// Parcels go to `listener`, which must not block, on any thread; with none they are dropped.
  /// When this returns, the listener before it is no longer running.
  virtual void listen(Listener listener) = 0;

  /// Every rank's text, by rank. All ranks call it, outside steps.
  virtual std::vector<std::string> all_gather(const std::string& text) = 0;

  /// Seconds on a clock that all ranks share.
  virtual double now() const = 0;
};

inline double steady_seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace actorpp
