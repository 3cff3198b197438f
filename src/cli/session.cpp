#include "cli/session.hpp"

#include <ATen/Parallel.h>
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <cstdlib>
#include <exception>
#include <mutex>
#include <string_view>
#include <thread>
#include <utility>

#include "actorpp/front_end.hpp"
#include "cli/commands.hpp"
#include "cli/launcher.hpp"
#include "cli/limits.hpp"
#include "cli/signals.hpp"

namespace actorpp::cli {
namespace {

/// Starting thousands of ranks can take longer than supervisor.timeout.
constexpr double least_start_seconds = 120;
constexpr double ending_seconds = 4;  // added to that timeout for MPI_Finalize

[[noreturn]] void abort_job(const std::string& text) {
  say_error(text + memory_limit_note());
  // mpirun drops output that it has not read when the abort reaches it.
  std::this_thread::sleep_for(std::chrono::milliseconds(100));
  MPI_Abort(MPI_COMM_WORLD, exit_failure);
  std::_Exit(exit_failure);
}

/// For when MPI cannot abort, as it has not started or is ending.
[[noreturn]] void exit_now(const std::string& text) {
  say_error(text);
  std::_Exit(exit_failure);
}

void start_mpi() {
  int provided = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided);
  if (provided < MPI_THREAD_SERIALIZED) exit_now("this MPI lacks MPI_THREAD_SERIALIZED");
}

/// Ends the process unless it is destroyed in time. MPI's start and end have no heartbeats.
std::jthread watchdog(double seconds, const char* what) {
  return std::jthread([=](const std::stop_token& stop) {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any().wait_for(lock, stop, std::chrono::duration<double>(seconds),
                                           [] { return false; });
    if (stop.stop_requested()) return;
    exit_now(fmt::format("{} took over {} s, so a rank is lost", what, seconds));
  });
}

/// If `work` throws on any rank, all throw the error of the lowest such rank.
void on_every_rank(int rank, int ranks, const std::function<void()>& work) {
  std::string text;
  int status = 0;
  try {
    work();
  } catch (const std::exception& error) {
    text = (rank == 0 ? "" : fmt::format("rank {}: ", rank)) + error_text(error);
    status = dynamic_cast<const InputError*>(&error) != nullptr ? exit_bad_input : exit_failure;
  }
  int failed = status == 0 ? ranks : rank;
  MPI_Allreduce(MPI_IN_PLACE, &failed, 1, MPI_INT, MPI_MIN, MPI_COMM_WORLD);
  if (failed == ranks) return;
  auto length = static_cast<int>(text.size());
  for (int* number : {&status, &length}) MPI_Bcast(number, 1, MPI_INT, failed, MPI_COMM_WORLD);
  text.resize(length);
  MPI_Bcast(text.data(), length, MPI_CHAR, failed, MPI_COMM_WORLD);
  if (status == exit_bad_input) throw InputError(text);
  throw RunError(text);
}

/// False if the input ends first, as it does when the launcher is gone.
bool await_release(int rank) {
  constexpr auto interval = std::chrono::milliseconds(4);
  char line = 0;
  int released = rank == 0 && TEMP_FAILURE_RETRY(read(STDIN_FILENO, &line, 1)) == 1 ? 1 : 0;
  // MPI's own waits spin.
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Ibcast(&released, 1, MPI_INT, 0, MPI_COMM_WORLD, &request);
  for (int done = 0; MPI_Test(&request, &done, MPI_STATUS_IGNORE) == MPI_SUCCESS && done == 0;) {
    std::this_thread::sleep_for(interval);
  }
  return released != 0;
}

/// The library names its own arguments, where the program has flags.
std::string with_flags(std::string text) {
  if (text.starts_with("prompt: ")) return "--" + text;
  if (text.starts_with("max_new_tokens: ")) return "--max-new-tokens" + text.substr(text.find(':'));
  const auto replace = [&](std::string_view argument, std::string_view flag) {
    if (const size_t place = text.rfind(argument); place != std::string::npos) {
      text.replace(place, argument.size(), flag);
    }
  };
  replace("set RuntimeOptions::allow_changes, ", "give --allow-changes, ");
  replace("set RuntimeOptions::overwrite", "give --overwrite");
  replace("Runtime::chat", "--chat");
  return text;
}

int with_ranks(double timeout_seconds, const std::function<void()>& prepare,
               const std::function<int()>& command, bool spare = false) {
  set_gpu_environment();
  std::jthread deadline = watchdog(std::max(timeout_seconds, least_start_seconds), "starting MPI");
  name_limits_on_exit(start_mpi);
  int rank = 0;
  int ranks = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);

  int status = exit_failure;
  try {
    if (const std::optional<Launcher> launcher = launcher_of_several(); launcher && ranks == 1) {
      status = launcher->refuse(
          fmt::format("{} gives each a world of one, so each would run the whole job alone",
                      versions().mpi),
          launcher->cure);
    } else {
      if (spare) deadline = {};
      if (!spare || await_release(rank)) {
        on_every_rank(rank, ranks, prepare);
        deadline = {};
        status = command();
      }
    }
  } catch (const InputError& error) {
    if (rank == 0) say_error(with_flags(error.what()));
    status = exit_bad_input;
  } catch (const RunError& error) {
    if (rank == 0) say_error(error.what() + memory_limit_note());
  } catch (const std::exception& error) {
    abort_job(fmt::format("rank {}: {}", rank, error_text(error)));
  }
  std::cout.flush();
  deadline = watchdog(timeout_seconds + ending_seconds, "ending MPI");
  MPI_Finalize();
  return status;
}

}  // namespace

void set_gpu_environment() {
  // Without it, a GPU need not start different communicators' kernels in the order of the calls.
  setenv("NCCL_LAUNCH_ORDER_IMPLICIT", "1", /*overwrite=*/0);
  setenv("NCCL_COMM_BLOCKING", "0", /*overwrite=*/0);  // or an nccl.conf could override our config
  // Otherwise a small tensor can split the logits' cached block, and the next ones find no room.
  if (std::getenv("PYTORCH_ALLOC_CONF") == nullptr) {
    setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True", /*overwrite=*/0);
  }
}

int in_session(const std::function<Topology()>& load, const std::function<void(Topology&)>& prepare,
               const std::function<int(const Topology&)>& command, bool spare) {
  // The topology states the timeout, but its errors must wait until the ranks can agree on them.
  Topology topology;
  std::exception_ptr error;
  const auto read = [&] {
    topology = load();
    // The program, unlike the library, writes to the default folder.
    topology.origins.try_emplace("output.dir", topology.file.string());
  };
  try {
    read();
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  return with_ranks(
      topology.supervisor.timeout_seconds,
      [&] {
        if (spare) read();  // the file may have been edited while it waited
        if (error && !spare) std::rethrow_exception(error);
        prepare(topology);
      },
      [&] { return command(topology); }, spare);
}

Runtime open_runtime(const Topology& topology, RuntimeOptions options) {
  options.exclusive_mpi = true;
  options.console = &std::cout;
  options.console_is_terminal = isatty(STDOUT_FILENO) != 0;
  options.on_warning = say;
  options.on_lost_rank = abort_job;
  Runtime runtime(topology, MPI_COMM_WORLD, std::move(options));
  // This also keeps MKL from choosing fewer.
  at::set_num_threads(*runtime.topology().train.threads);
  if (runtime.rank() == 0) announce_stop_signals(runtime.topology().checkpoint.every > 0);
  return runtime;
}

std::optional<int> launched_ranks() {
  const std::optional<Launcher> launcher = launcher_of_several();
  return launcher && launcher->for_mpi ? launcher->tasks : std::nullopt;
}

int refuse_command_line(const std::string& text) {
  return with_ranks(least_start_seconds, [&] { throw InputError(text); }, {});
}

}  // namespace actorpp::cli
