#pragma once

#include <mutex>
#include <utility>

#include "comm/transport.hpp"
#include "cost/hardware.hpp"

namespace actorpp {

/// The transport of a job with one rank.
class LocalTransport final : public Transport {
 public:
  int rank() const override { return 0; }
  int ranks() const override { return 1; }
  void send(int /*rank*/, Parcel parcel) override {
    const std::scoped_lock lock(mutex_);
    if (listener_) listener_(std::move(parcel));
  }
  void listen(Listener listener) override {
    const std::scoped_lock lock(mutex_);
    listener_ = std::move(listener);
  }
  void attend(const std::function<bool()>& done, double seconds) override {
    for (const double end = now() + seconds; !done() && now() < end;) continue;
  }
  double cores() const override { return node_cores(); }
  std::vector<std::string> gather(const std::string& text) override { return {text}; }
  std::string broadcast(std::string text) override { return text; }
  std::string scatter(const std::vector<std::string>& texts) override { return texts.front(); }
  double now() const override { return steady_seconds() - origin_; }

 private:
  double origin_ = steady_seconds();
  std::mutex mutex_;
  Listener listener_;
};

}  // namespace actorpp
