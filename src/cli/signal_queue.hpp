#pragma once

#include <pthread.h>

#include <chrono>
#include <csignal>

namespace actorpp::cli {

/// The launcher's signals are blocked and taken from the queue, so none is lost between two starts.
class SignalQueue {
 public:
  SignalQueue() {
    sigemptyset(&watched_);
    for (const int signal : {SIGTERM, SIGINT, SIGUSR1, SIGCHLD}) sigaddset(&watched_, signal);
    std::signal(SIGCHLD, SIG_DFL);  // if it were inherited as ignored, there would be no status
    sigprocmask(SIG_BLOCK, &watched_, nullptr);
    // Under Python, other threads have started without the mask.
    static const pthread_t owner = pthread_self();
    for (const int signal : {SIGTERM, SIGINT, SIGUSR1}) {
      std::signal(signal, [](int number) { pthread_kill(owner, number); });
    }
  }

  /// The next one, or -1.
  int wait(std::chrono::nanoseconds limit) const {
    using namespace std::chrono_literals;
    const timespec time{.tv_sec = limit / 1s, .tv_nsec = (limit % 1s).count()};
    return sigtimedwait(&watched_, nullptr, &time);
  }

  static bool asks_to_stop(int signal) { return signal > 0 && signal != SIGCHLD; }

  /// False if a signal cut it short.
  bool sleep(std::chrono::milliseconds pause) const {
    const auto end = std::chrono::steady_clock::now() + pause;
    for (auto now = std::chrono::steady_clock::now(); now < end;
         now = std::chrono::steady_clock::now()) {
      if (asks_to_stop(wait(end - now))) return false;
    }
    return true;
  }

 private:
  sigset_t watched_{};
};

}  // namespace actorpp::cli
