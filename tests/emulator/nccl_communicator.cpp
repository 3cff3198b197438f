// Communicators between the processes of one machine. A kernel ends only when its matches run, and
// a GPU runs one at a time, in the order of the launches. That is the strictest that "Using
// multiple NCCL communicators concurrently" in NCCL's user guide allows.
#include "tests/emulator/nccl_communicator.hpp"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <future>
#include <map>
#include <mutex>
#include <set>

namespace emulator {
namespace {

constexpr int pause_us = 1000;
constexpr int64_t buffer_bytes = int64_t{32} << 20;  // for each peer; an estimate

bool put(int socket, const void* data, size_t size) {
  for (const char* next = static_cast<const char*>(data); size > 0;) {
    const ssize_t sent = send(socket, next, size, MSG_NOSIGNAL);
    if (sent < 0 && errno != EINTR) return false;
    next += std::max<ssize_t>(sent, 0);
    size -= std::max<ssize_t>(sent, 0);
  }
  return true;
}

bool get(int socket, void* data, size_t size) {
  for (char* next = static_cast<char*>(data); size > 0;) {
    const ssize_t got = recv(socket, next, size, 0);
    if (got == 0 || (got < 0 && errno != EINTR)) return false;
    next += std::max<ssize_t>(got, 0);
    size -= std::max<ssize_t>(got, 0);
  }
  return true;
}

/// An abstract socket's name, so that no file is left behind.
struct Address {
  Address(const std::string& id, int rank) {
    std::snprintf(name.sun_path + 1, sizeof name.sun_path - 1, "%.64s/%d", id.c_str(), rank);
  }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&name); }

  sockaddr_un name{AF_UNIX};
};

struct Greeting {
  int rank = 0;
  int use = 0;
  std::array<char, 128> gpu{};
};

int new_socket() { return socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0); }

void hang_until_aborted(const ncclComm& communicator) {
  while (!communicator.ended) usleep(pause_us);
}

/// False if the peer has gone.
bool carry_out(const Transfer& transfer, const Operation& operation,
               const std::function<void()>& on_read) {
  const int socket = transfer.channel->socket;
  std::array<char, 128> ours{};
  std::array<char, 128> theirs{};
  operation.signature.copy(ours.data(), ours.size() - 1);
  if (!put(socket, &ours, sizeof ours) || !get(socket, &theirs, sizeof theirs)) return false;
  // NCCL leaves this undefined: it may hang, or corrupt data.
  if (ours != theirs) {
    fail(std::string("the ranks' NCCL calls do not match: ") + ours.data() + " here, and " +
         theirs.data() + " there");
  }
  const size_t size = computes_values() ? transfer.size : 0;
  if (!transfer.sends) return get(socket, transfer.bytes, size);
  if (size > 0) usleep(pause_us);  // a late read finds more buffers that were reused too soon
  const std::string copy(transfer.bytes, size);
  on_read();
  return put(socket, copy.data(), size);
}

/// The transfers of one kernel go on together, and those of one channel in order.
bool run_kernel(const std::vector<Operation>& operations, std::atomic<bool>& all_read) {
  std::map<Channel*, std::vector<std::pair<const Transfer*, const Operation*>>> by_channel;
  std::atomic<int> unread = 0;
  for (const Operation& operation : operations) {
    for (const Transfer& transfer : operation.transfers) {
      by_channel[transfer.channel].emplace_back(&transfer, &operation);
      ++unread;
    }
  }
  const auto on_read = [&] {
    if (--unread == 0) all_read = true;
  };
  std::vector<std::future<bool>> results;
  for (const auto& entry : by_channel) {
    const auto policy = by_channel.size() == 1 ? std::launch::deferred : std::launch::async;
    results.push_back(std::async(policy, [&] {
      return std::ranges::all_of(entry.second, [&](const auto& each) {
        return carry_out(*each.first, *each.second, on_read);
      });
    }));
  }
  if (!std::ranges::all_of(results, &std::future<bool>::get)) return false;
  for (const Operation& operation : operations) {
    if (operation.finish && computes_values()) operation.finish();
  }
  return true;
}

/// The order among a GPU's kernels is kept by turns, not by events, which would hide races.
struct Turns {
  uint64_t given = 0;
  std::atomic<uint64_t> ended = 0;
};

}  // namespace
}  // namespace emulator

using namespace emulator;

ncclResult_t ncclComm::join(const std::string& id) {
  if (setting("NCCL_HANG_AT", -1) == 0) hang_until_aborted(*this);
  const int listener = new_socket();
  if (bind(listener, Address(id, rank).get(), sizeof(sockaddr_un)) != 0 ||
      listen(listener, SOMAXCONN) != 0) {
    return refuse(ncclSystemError, "two ranks of a communicator have one number");
  }
  Greeting ours{rank};
  const char* host = std::getenv("NCCL_HOSTID");
  std::snprintf(ours.gpu.data(), ours.gpu.size(), "%d %s", physical_device(device),
                host ? host : "");
  for (int peer = 0; peer < ranks; ++peer) {
    for (ours.use = PointToPoint; ours.use <= Collective; ++ours.use) {
      const int socket = peers[peer].to[ours.use].socket = new_socket();
      while (!ended && connect(socket, Address(id, peer).get(), sizeof(sockaddr_un)) != 0) {
        usleep(pause_us);
      }
      put(socket, &ours, sizeof ours);
    }
  }
  std::set<std::array<char, 128>> gpus;
  for (int heard = 0; heard < 2 * ranks && !ended;) {
    if (pollfd waiting{listener, POLLIN}; poll(&waiting, 1, 10) <= 0) continue;
    const int socket = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC);
    if (Greeting theirs; get(socket, &theirs, sizeof theirs)) {
      peers.at(theirs.rank).from.at(theirs.use).socket = socket;
      gpus.insert(theirs.gpu);
      ++heard;
    }
  }
  close(listener);
  joined = true;
  if (ended) return ncclRemoteError;
  // As initTransportsRank in NCCL's init.cc does.
  if (std::ssize(gpus) < ranks) return refuse(ncclInvalidUsage, "Duplicate GPU detected");
  if (!reserve(device, buffer_bytes * (ranks - 1))) {
    return refuse(ncclUnhandledCudaError, "out of memory for NCCL's buffers");
  }
  count("communicators");
  return ncclSuccess;
}

ncclResult_t ncclComm::launch(std::vector<Operation> operations) {
  std::vector<int> fresh;
  Work work{operations.front().name, {}, {}, /*eager=*/true, std::make_shared<std::atomic<bool>>()};
  for (const Operation& operation : operations) {
    work.accesses.insert(work.accesses.end(), operation.accesses.begin(), operation.accesses.end());
    for (const Transfer& transfer : operation.transfers) {
      if (!std::exchange(transfer.channel->connected, true))
        fresh.push_back(transfer.channel->socket);
    }
  }
  char byte = 0;
  for (const int socket : fresh) put(socket, &byte, 1);
  for (const int socket : fresh) {
    if (!get(socket, &byte, 1)) return refuse(ncclRemoteError, "a peer has gone");
  }

  static std::mutex mutex;
  static auto& turns_by_device = *new std::map<int, Turns>;
  const std::scoped_lock lock(mutex);
  Turns& turns = turns_by_device[device];
  cudaStream_t stream = operations.front().stream;
  ++kernels;
  // A peer's answer shows that a send has been read, though no event here does. So a kernel that
  // only sends stops counting for races once it has read everything.
  work.run = [this, &turns, turn = turns.given++, all_read = work.over,
              operations = std::move(operations)] {
    for (uint64_t now = turns.ended; now != turn; now = turns.ended) turns.ended.wait(now);
    const auto number = static_cast<int64_t>(turn) + 1;
    const bool hangs = number == setting("NCCL_HANG_AT", -1);
    const bool fails = number == setting("NCCL_FAIL_AT", -1);
    if (hangs || fails || !run_kernel(operations, *all_read)) {
      if (!hangs)
        kernel_error = refuse(ncclRemoteError, "a peer has gone, or the network has failed");
      hang_until_aborted(*this);
    }
    --kernels;
    ++turns.ended;
    turns.ended.notify_all();
  };
  enqueue(stream, std::move(work));
  return ncclSuccess;
}

void ncclComm::shut_down() {
  ended = true;
  if (!joined) return;
  for (const Peer& peer : peers) {
    for (const auto& channels : {peer.to, peer.from}) {
      for (const Channel& channel : channels) shutdown(channel.socket, SHUT_RDWR);
    }
  }
}
