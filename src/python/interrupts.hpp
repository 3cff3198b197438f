#pragma once

#include <atomic>
#include <csignal>
#include <cstdlib>
#include <map>
#include <vector>

namespace actorpp::python {

/// Python handles a signal only between its own instructions, and a KeyboardInterrupt within a
/// callback would end the runtime. So for the time of a call, a signal only sets a flag. It is for
/// Python's main thread.
class DeferredInterrupt {
 public:
  /// `stop` must outlive `end`. `second_exits` is about Ctrl-C.
  void begin(const std::vector<int>& signals, std::atomic<bool>& stop, bool second_exits) {
    received = 0;
    flag = &stop;
    exits = second_exits;
    struct sigaction action{};
    action.sa_handler = on_interrupt;
    action.sa_flags = SA_RESTART;
    for (const int number : signals) {
      sigaction(number, nullptr, &before_[number]);
      if (before_[number].sa_handler != SIG_IGN) sigaction(number, &action, nullptr);
    }
  }

  /// The last signal that has come, or 0.
  int end() {
    for (const auto& [number, action] : before_) sigaction(number, &action, nullptr);
    return received;
  }

 private:
  static void on_interrupt(int number) {
    if (received.exchange(number) != 0 && number == SIGINT && exits) std::_Exit(128 + number);
    *flag.load() = true;
  }

  static inline std::atomic<int> received;
  static inline std::atomic<bool> exits;
  static inline std::atomic<std::atomic<bool>*> flag;
  std::map<int, struct sigaction> before_;
};

}  // namespace actorpp::python
