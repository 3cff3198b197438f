#pragma once

#include <nccl.h>

#include <array>
#include <atomic>
#include <optional>

#include "tests/emulator/emulator.hpp"

namespace emulator {

/// One direction between two ranks: a Unix socket.
struct Channel {
  int socket = -1;
  bool connected = false;  // both ends have made their first call on it
};

/// One send or receive within a kernel.
struct Transfer {
  Channel* channel = nullptr;
  bool sends = false;
  char* bytes = nullptr;  // as the host sees them
  size_t size = 0;
};

/// A call of NCCL, as the transfers that carry it out.
struct Operation {
  ncclComm_t communicator = nullptr;
  cudaStream_t stream = nullptr;
  std::string name;
  std::string signature;  // what the ranks must agree on
  std::vector<Access> accesses;
  std::vector<Transfer> transfers;
  std::function<void()> finish;  // after the transfers; may be empty
};

/// Adds it to this thread's group, or with none open launches it.
ncclResult_t submit(Operation operation);
/// ncclSuccess if the communicator takes a call now.
ncclResult_t check_ready(ncclComm_t communicator);
/// Returns `result`, and keeps `text` for ncclGetLastError.
ncclResult_t refuse(ncclResult_t result, const std::string& text);

}  // namespace emulator

/// Never freed, so that a call after its end is found.
struct ncclComm {
  enum Use { PointToPoint, Collective };
  struct Peer {
    std::array<emulator::Channel, 2> to;  // by use
    std::array<emulator::Channel, 2> from;
  };

  /// Waits for every rank of `id`.
  ncclResult_t join(const std::string& id);
  /// Queues one kernel for the operations. Like NCCL's run-time connection, it first waits for each
  /// peer that a channel has not been used with.
  ncclResult_t launch(std::vector<emulator::Operation> operations);
  /// Ends every wait of this communicator, on any thread.
  void shut_down();

  int rank = 0;
  int ranks = 0;
  int device = 0;
  bool blocking = true;
  std::vector<Peer> peers;
  std::atomic<ncclResult_t> state = ncclInProgress;  // of the last call
  std::atomic<ncclResult_t> kernel_error = ncclSuccess;
  std::atomic<int> kernels = 0;  // that have not ended
  std::atomic<bool> joined = false;
  std::atomic<bool> ended = false;
};
