#include "cli/signals.hpp"

#include <atomic>
#include <csignal>
#include <cstdlib>

namespace actorpp::cli {
namespace {

std::atomic<bool> signalled = false;
std::atomic<bool> interrupted_before = false;

void on_signal(int number) {
  if (number == SIGINT && interrupted_before.exchange(true)) std::_Exit(128 + SIGINT);
  signalled = true;
}

}  // namespace

void catch_stop_signals() {
  struct sigaction action{};
  action.sa_handler = on_signal;
  action.sa_flags = SA_RESTART;
  for (const int number : {SIGTERM, SIGINT, SIGUSR1}) sigaction(number, &action, nullptr);
}

bool stop_signalled() { return signalled; }

}  // namespace actorpp::cli
