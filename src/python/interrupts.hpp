#pragma once

#include <atomic>
#include <csignal>
#include <cstdlib>

namespace actorpp::python {

/// Python handles a signal only between its own instructions, and a KeyboardInterrupt within a
/// callback would end the runtime. So for the time of a call, Ctrl-C only sets a flag. It is for
/// Python's main thread.
class DeferredInterrupt {
 public:
  /// `stop` must outlive `end`.
  void begin(std::atomic<bool>& stop, bool second_exits) {
    received = false;
    flag = &stop;
    exits = second_exits;
    sigaction(SIGINT, nullptr, &before_);
    if (before_.sa_handler == SIG_IGN) return;
    struct sigaction action{};
    action.sa_handler = on_interrupt;
    action.sa_flags = SA_RESTART;
    sigaction(SIGINT, &action, nullptr);
  }

  /// Whether one has come.
  bool end() {
    sigaction(SIGINT, &before_, nullptr);
    return received;
  }

 private:
  static void on_interrupt(int number) {
    if (received.exchange(true) && exits) std::_Exit(128 + number);
    *flag.load() = true;
  }

  static inline std::atomic<bool> received;
  static inline std::atomic<bool> exits;
  static inline std::atomic<std::atomic<bool>*> flag;
  struct sigaction before_{};
};

}  // namespace actorpp::python
