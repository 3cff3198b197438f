#pragma once

#include <condition_variable>
#include <deque>
#include <future>
#include <list>
#include <map>
#include <mutex>
#include <thread>

#include "comm/transport.hpp"
#include "device/nccl.hpp"

namespace actorpp::testing {

/// Stands in for a GPU and its NCCL, at the worst that their documents allow. Opening, first use
/// and closing block until the other end comes. The GPU runs one transfer at a time, whatever the
/// streams, and touches a buffer only once both ends run. A wait that never ends, sizes that differ
/// and a call that NCCL forbids are all errors.
class StrictGpu final : public Device, public Nccl {
 public:
  /// `wire` joins the ranks' stand-ins, and nothing else uses it.
  explicit StrictGpu(std::unique_ptr<Transport> wire);
  ~StrictGpu() override;

  /// As if the network had failed: every transfer hangs until it is aborted.
  void break_down(const std::string& text);
  int unclosed() const;
  int64_t transfers() const { return transfers_; }

  std::unique_ptr<Stream> make_stream(Priority priority) override;
  /// Matrices and float vectors count as its own, which leaves a microbatch's integers to the host.
  bool holds(const at::Tensor& tensor) const override {
    return tensor.dim() > (tensor.is_floating_point() ? 0 : 1);
  }
  std::string identity() const override { return std::to_string(wire_->rank()); }
  bool has_flash_attention() const override { return false; }
  int64_t memory_bytes() const override { return 0; }
  int64_t peak_memory_bytes() const override { return 0; }
  Range name_range(const std::string& /*name*/) override { return nullptr; }
  Range capture_range() override { return nullptr; }

  std::string unique_id() override;
  Communicator open(const std::string& id, End end) override;
  void send(Communicator communicator, const void* data, size_t bytes, Stream& stream) override;
  void receive(Communicator communicator, void* data, size_t bytes, Stream& stream) override;
  std::optional<std::string> error(Communicator communicator) override;
  void abort(Communicator communicator) override;
  void close(Communicator communicator) override;

 private:
  struct Channel {
    std::string id;
    End end = End::Sender;
    int peer = 0;
    int64_t launched = 0;
    int64_t ended = 0;
    Stream* stream = nullptr;
    bool open = true;
  };

  void launch(Channel& channel, End end, Stream& stream, std::function<void(std::string)> kernel);
  void run_kernels(const std::stop_token& stop);
  void tell(const Channel& channel, const std::string& topic, at::Tensor content);
  at::Tensor hear(const Channel& channel, const std::string& topic);
  void meet(const Channel& channel, const std::string& topic);
  void require(bool condition, const std::string& text);

  std::unique_ptr<Transport> wire_;
  std::atomic<int64_t> transfers_ = 0;
  mutable std::mutex mutex_;
  std::condition_variable_any changed_;
  int ids_ = 0;
  std::list<Channel> channels_;
  std::map<std::string, at::Tensor> heard_;
  std::deque<std::packaged_task<void()>> kernels_;
  std::optional<std::string> error_;
  std::jthread runner_;
};

}  // namespace actorpp::testing
