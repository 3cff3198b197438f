#pragma once

#include <fmt/format.h>

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <string>
#include <thread>

#include "actorpp/events.hpp"

namespace actorpp {

/// Starting thousands of ranks can take longer than a heartbeat may.
inline constexpr double least_start_seconds = 120;
/// Beyond the timeout, for MPI's end.
inline constexpr double ending_seconds = 4;

/// Tells `missed` unless it is destroyed in time. It covers MPI's start and end, where there are
/// no heartbeats.
class Deadline {
 public:
  Deadline(double seconds, const std::string& what, const Notify& missed)
      : watcher_([seconds, what, missed](const std::stop_token& stop) {
          std::mutex mutex;
          std::unique_lock lock(mutex);
          std::condition_variable_any().wait_for(lock, stop, std::chrono::duration<double>(seconds),
                                                 [] { return false; });
          if (stop.stop_requested()) return;
          missed(fmt::format("{} took over {} s, so a rank is lost", what, seconds));
        }) {}

 private:
  std::jthread watcher_;
};

}  // namespace actorpp
