#pragma once

#include <chrono>
#include <functional>
#include <string>
#include <vector>

#include "actorpp/values.hpp"
#include "comm/process_group.hpp"
#include "device/device.hpp"

namespace actorpp {

struct Parcel {
  std::string header;
  Values values;
  DeviceEventPtr ready;  // the device has written the values
};

/// Starts one of MPI's collectives. Once it has ended, the transport's listener gets `end`.
using MpiCollectives = std::function<void(const NativeCall& call, Parcel end)>;

/// How the ranks of a job reach each other. Safe to share among threads. Only `attend` spins.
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

  /// For a thread that is about to sleep until a message comes: it runs the listener on what has
  /// come, and goes on doing so until `done` or for `seconds`. That spares waking two threads.
  virtual void attend(const std::function<bool()>& done, double seconds) = 0;
  /// The cores of this node for each of its ranks; 0 where attending gains nothing.
  virtual double cores() const = 0;

  // All ranks call these, outside steps. Only rank 0 ever holds something for each rank.

  /// Rank 0 gets every rank's text, by rank, and the others get none.
  virtual std::vector<std::string> gather(const std::string& text) = 0;
  /// Every rank gets rank 0's text.
  virtual std::string broadcast(std::string text) = 0;
  /// Each rank gets its own of rank 0's texts.
  virtual std::string scatter(const std::vector<std::string>& texts) = 0;
  void barrier() {
    gather({});
    broadcast({});
  }

  /// Joins the ranks that give the same `color`. All ranks call it, before the actors start.
  /// It is empty where the transport has no collectives.
  virtual MpiCollectives split(int /*color*/) { return {}; }

  /// Seconds on a clock that all ranks share.
  virtual double now() const = 0;
};

inline double steady_seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace actorpp
