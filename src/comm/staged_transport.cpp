#include "comm/staged_transport.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <thread>
#include <utility>

#include "device/failure.hpp"

namespace actorpp {
namespace {

class StagedTransport final : public Transport {
 public:
  StagedTransport(std::unique_ptr<Transport> host, FatalHandler fatal)
      : host_(std::move(host)),
        fatal_(std::move(fatal)),
        copier_([this](const std::stop_token& stop) { run(stop); }) {}

  int rank() const override { return host_->rank(); }
  int ranks() const override { return host_->ranks(); }
  double now() const override { return host_->now(); }
  void listen(Listener listener) override { host_->listen(std::move(listener)); }
  std::vector<std::string> gather(const std::string& text) override { return host_->gather(text); }
  std::string broadcast(std::string text) override { return host_->broadcast(std::move(text)); }
  std::string scatter(const std::vector<std::string>& texts) override {
    return host_->scatter(texts);
  }
  // A stage runs ahead of its device, so its waking is seldom what the step waits for.
  void attend(const std::function<bool()>& /*done*/, double /*seconds*/) override {}
  double cores() const override { return 0; }

  void send(int rank, Parcel parcel) override {
    const auto on_gpu = [](const Value& value) { return !value.tensor.is_cpu(); };
    if (std::ranges::none_of(parcel.values, on_gpu)) return host_->send(rank, std::move(parcel));
    const std::scoped_lock lock(mutex_);
    queue_.emplace_back(rank, std::move(parcel));
    queued_.notify_one();
  }

 private:
  void run(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    while (queued_.wait(lock, stop, [&] { return !queue_.empty(); })) {
      auto [to, parcel] = std::move(queue_.front());
      queue_.pop_front();
      lock.unlock();
      const std::string failure = failure_in([&] { host_->send(to, on_host(parcel)); });
      if (!failure.empty()) fatal_(fmt::format("rank {} cannot send tensors: {}", rank(), failure));
      lock.lock();
    }
  }

  Parcel on_host(const Parcel& parcel) {
    Parcel copy{parcel.header};
    Stream* stream = nullptr;
    for (const auto& [name, tensor, carries_gradient] : parcel.values) {
      if (!tensor.is_cpu() && stream == nullptr) {
        std::unique_ptr<Stream>& made = streams_[tensor.device().index()];
        if (!made) made = device_of(tensor.device()).make_stream(Device::Priority::Transfer);
        stream = made.get();
        stream->enter();
        stream->await(parcel.ready);
      }
      copy.values.set(name, download(tensor), carries_gradient);
    }
    if (stream != nullptr) stream->finish();
    return copy;
  }

  std::unique_ptr<Transport> host_;
  FatalHandler fatal_;
  std::mutex mutex_;
  std::condition_variable_any queued_;
  std::deque<std::pair<int, Parcel>> queue_;
  std::map<int, std::unique_ptr<Stream>> streams_;  // by GPU
  std::jthread copier_;
};

}  // namespace

std::unique_ptr<Transport> make_staged_transport(std::unique_ptr<Transport> host,
                                                 FatalHandler fatal) {
  return std::make_unique<StagedTransport>(std::move(host), std::move(fatal));
}

}  // namespace actorpp
