#pragma once

#include <condition_variable>
#include <map>
#include <mutex>
#include <utility>

#include "protocol/messages.hpp"

namespace actorpp {

/// Ends a wait in an inbox when the job is over. It is no failure of its own.
struct JobEnded : std::exception {};

/// Holds what a stage waits for in the middle of an action, when it cannot look at its mailbox.
/// Safe on any thread.
class Inbox {
 public:
  void put(const protocol::Awaited& key, protocol::Payload payload) {
    {
      const std::scoped_lock lock(mutex_);
      arrived_.emplace(key, std::move(payload));
    }
    changed_.notify_one();
  }

  /// Sleeps until it has come. Throws JobEnded.
  protocol::Payload take(const protocol::Awaited& key) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return closed_ || arrived_.contains(key); });
    if (closed_) throw JobEnded();
    return std::move(arrived_.extract(key).mapped());
  }

  void close() {
    const std::scoped_lock lock(mutex_);
    closed_ = true;
    changed_.notify_all();
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<protocol::Awaited, protocol::Payload> arrived_;
  bool closed_ = false;
};

}  // namespace actorpp
