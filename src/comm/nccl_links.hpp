#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <optional>
#include <thread>

#include "comm/device_setup.hpp"
#include "comm/transport.hpp"

namespace actorpp {

/// This rank's ends of the job's links, each with a communicator and a stream of its own.
class NcclLinks {
 public:
  /// Collective. It connects every link now, since NCCL would else do so on first use, blocking
  /// until the other end comes. Both arguments must outlive it.
  NcclLinks(const DeviceSetup& setup, Transport& bootstrap);

  /// An index into the setup's links, for one that starts or ends on this rank.
  std::optional<int> find(const Link& link) const;

  /// One thread makes these calls, in an order that all ranks share. It enters the link, and then
  /// sends or receives contiguous tensors, which it keeps until the mark.
  void enter(int link);
  Mark transfer(int link, const std::vector<at::Tensor>& tensors);

  /// Aborts the communicators and calls the fatal handler, the first time only.
  void fail(const std::string& text);
  bool failed() const { return failed_; }
  /// Collective, once every transfer has ended.
  void close();

 private:
  struct End {
    Nccl::End role = Nccl::End::Sender;
    std::unique_ptr<Stream> stream;
    Nccl::Communicator communicator = nullptr;
  };

  void open(int link, const std::string& id);
  void watch(const std::stop_token& stop);
  std::string describe(int link) const;

  const DeviceSetup* setup_;
  int rank_;
  std::map<int, End> ends_;
  // NCCL forbids aborting a communicator during a call on it.
  std::timed_mutex calls_;
  std::timed_mutex asking_;
  std::atomic<bool> failed_ = false;
  std::jthread watcher_;
};

}  // namespace actorpp
