#include "cli/limits.hpp"

#include <fmt/format.h>
#include <pthread.h>
#include <sys/resource.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <cstdlib>
#include <exception>
#include <iterator>
#include <span>
#include <string_view>
#include <tuple>
#include <utility>

#include "cli/commands.hpp"

namespace actorpp::cli {
namespace {

struct ProcessLimit {
  int resource;
  char flag;  // ulimit's
  rlim_t unit;
};

constexpr std::array<ProcessLimit, 5> process_limits = {{{RLIMIT_AS, 'v', 1024},
                                                         {RLIMIT_DATA, 'd', 1024},
                                                         {RLIMIT_FSIZE, 'f', 1024},
                                                         {RLIMIT_NPROC, 'u', 1},
                                                         {RLIMIT_NOFILE, 'n', 1}}};
constexpr auto memory_limits = std::span(process_limits).first<2>();
constexpr size_t thread_stack_bytes = size_t{8} << 20;

/// On the stack, as the heap may be what has run out.
using LimitsText = fmt::basic_memory_buffer<char, 2048>;

void append_limits(LimitsText& text, std::span<const ProcessLimit> limits) {
  std::string_view opening = "\nThe process runs under ulimit";
  for (const ProcessLimit& limit : limits) {
    rlimit set{};
    if (getrlimit(limit.resource, &set) != 0 || set.rlim_cur == RLIM_INFINITY) continue;
    fmt::format_to(std::back_inserter(text), "{} -{} {}", std::exchange(opening, ""), limit.flag,
                   set.rlim_cur / limit.unit);
  }
}

}  // namespace

void end_at_limit(std::string_view what, std::string_view cause, std::string_view advice) {
  static std::atomic_flag ending;
  while (ending.test_and_set()) pause();  // several threads may meet the limit at once
  LimitsText text;
  fmt::format_to(std::back_inserter(text), "actorpp: error: {}: {:.1000}. {}", what, cause, advice);
  append_limits(text, process_limits);
  text.push_back('\n');
  std::ignore = ::write(STDERR_FILENO, text.data(), text.size());
  std::_Exit(exit_failure);
}

[[noreturn]] static void end_on_uncaught() {
  const char* cause = "an unknown error";
  const std::exception_ptr uncaught = std::current_exception();
  try {
    if (uncaught) std::rethrow_exception(uncaught);
  } catch (const std::exception& error) {
    cause = error.what();
  } catch (...) {  // NOLINT(bugprone-empty-catch): it has no text
  }
  end_at_limit("cannot go on", cause, "If memory or another limit ran out, raise it");
}

void prepare_for_limits() {
  std::set_terminate(end_on_uncaught);
  std::signal(SIGXFSZ, SIG_IGN);  // a write past `ulimit -f` then fails, and its file is named
  // Otherwise each thread gets `ulimit -s`, which may be too small for it, or use up `ulimit -v`.
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, thread_stack_bytes);
  pthread_setattr_default_np(&attributes);
  pthread_attr_destroy(&attributes);
}

std::string memory_limit_note() {
  LimitsText text;
  append_limits(text, memory_limits);
  return fmt::to_string(text);
}

void name_limits_on_exit(void (*start)()) {
  static bool starting = false;
  std::atexit([] {
    if (!starting) return;
    end_at_limit("cannot start MPI", "it gives the reason above",
                 "Use the launcher of this MPI, or raise the limit that is too low");
  });
  starting = true;
  start();
  starting = false;
}

}  // namespace actorpp::cli
