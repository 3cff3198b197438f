#pragma once

#include <fmt/format.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "actors/client_mailbox.hpp"
#include "protocol/stall_detector.hpp"

namespace actorpp::actors {

struct SupervisorActivity {
  std::atomic<int64_t> own_heartbeats = 0;  // that it has taken from its own rank
  std::atomic<bool> in_long_command = false;
};

/// The supervisor finds stalls, so this thread finds one of the supervisor's own. A stage that
/// hangs while it holds an actor's mailbox causes one too, so this thread posts to no actor.
inline std::jthread watch_supervisor(const SupervisorActivity& activity,
                                     const Topology::Supervisor& settings, ClientMailbox& client) {
  return std::jthread([&](const std::stop_token& stop) {
    const std::chrono::duration<double> interval(protocol::heartbeat_seconds(settings));
    const double limit =
        settings.stall_timeout_seconds.value_or(protocol::least_auto_stall_seconds) +
        settings.timeout_seconds;
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any never;
    int64_t seen = 0;
    // Counted, not timed: suspending the whole job is no stall.
    for (int quiet = 0; quiet * interval.count() < limit; ++quiet) {
      if (never.wait_for(lock, stop, interval, [&] { return stop.stop_requested(); })) return;
      const int64_t before = std::exchange(seen, activity.own_heartbeats.load());
      if (seen != before || activity.in_long_command) quiet = -1;
    }
    client.abort(fmt::format("the supervisor on rank 0 has been stuck for {:g} s; raise "
                             "supervisor.stall_timeout if it is only slow",
                             limit),
                 protocol::Stop::Reason::Stalled);
  });
}

}  // namespace actorpp::actors
