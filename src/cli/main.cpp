// What only an executable can do, so `python -m actorpp` goes without it.
#include <dlfcn.h>
#include <pthread.h>

#include <cerrno>
#include <filesystem>

#include "cli/commands.hpp"
#include "cli/limits.hpp"

// In main() it would be too late: LibTorch allocates memory while it is loaded.
[[gnu::used, gnu::section(".preinit_array")]] static const auto before_libraries =
    &actorpp::cli::prepare_for_limits;

// Most commands need no GPU, and start sooner without the CUDA module.
extern "C" const bool actorpp_loads_cuda_on_demand = true;

/// Every library's threads start here. When one cannot, LibTorch's pool would wait for it for good,
/// and OpenMP would exit under the running threads.
// NOLINTNEXTLINE(bugprone-exception-escape): only a wrong format string makes fmt throw
extern "C" int pthread_create(pthread_t* thread, const pthread_attr_t* attributes,
                              void* (*work)(void*), void* argument) noexcept {
  static const auto create =
      reinterpret_cast<decltype(&pthread_create)>(dlsym(RTLD_NEXT, "pthread_create"));
  const int code = create(thread, attributes, work, argument);
  if (code != EAGAIN && code != ENOMEM) return code;
  actorpp::cli::end_at_limit(
      "cannot start a thread", "the limit on memory or on processes is reached",
      "Lower train.threads, or raise ulimit -v, ulimit -u or the container's pids.max");
}

// NOLINTNEXTLINE(bugprone-exception-escape): prepare_for_limits has set what reports one
int main(int count, char** arguments) {
  return actorpp::cli::run_command_line({std::filesystem::read_symlink("/proc/self/exe")},
                                        {arguments + 1, arguments + count});
}
