#include "cli/session.hpp"

#include <fmt/format.h>
#include <mpi.h>

#include <condition_variable>
#include <cstdlib>
#include <mutex>
#include <optional>
#include <thread>

#include "actorpp/error.hpp"
#include "cli/console.hpp"
#include "comm/device_transport.hpp"
#include "comm/local_transport.hpp"
#include "comm/mpi_transport.hpp"
#include "device/failure.hpp"

namespace actorpp::cli {
namespace {

// Starting thousands of ranks can take longer than a heartbeat may.
constexpr double least_start_seconds = 120;

/// An error that every rank has heard of.
class SharedError : public std::runtime_error {
 public:
  SharedError(int status, const std::string& text) : std::runtime_error(text), status(status) {}
  int status;
};

[[noreturn]] void abort_job(const std::string& text) {
  say_error(text);
  // mpirun drops output that it has not read when the abort reaches it.
  std::this_thread::sleep_for(std::chrono::milliseconds(100));
  MPI_Abort(MPI_COMM_WORLD, exit_failure);
  std::_Exit(exit_failure);
}

/// Ends the process unless it is destroyed in time. It covers MPI's start and end, where there
/// are no heartbeats.
class Deadline {
 public:
  Deadline(double seconds, const std::string& what)
      : watcher_([seconds, what](const std::stop_token& stop) {
          std::mutex mutex;
          std::unique_lock lock(mutex);
          std::condition_variable_any().wait_for(lock, stop, std::chrono::duration<double>(seconds),
                                                 [] { return false; });
          if (stop.stop_requested()) return;
          say_error(fmt::format("{} took over {} s, so a rank is lost", what, seconds));
          std::_Exit(exit_failure);
        }) {}

 private:
  std::jthread watcher_;
};

/// Another MPI's launcher starts each rank as a job of its own, and they would all train alone.
void check_launcher(int ranks) {
  if (const int started = launched_ranks().value_or(ranks); started != ranks) {
    throw InputError(fmt::format(
        "mpirun started {} ranks, but MPI sees {}: use the mpirun of the MPI that actorpp was "
        "built with, which `. .venv/bin/activate` gives",
        started, ranks));
  }
}

int with_ranks(double timeout_seconds, const std::function<int(const Session&)>& command) {
  std::optional<Deadline> deadline(std::in_place, std::max(timeout_seconds, least_start_seconds),
                                   "starting MPI");
  int provided = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided);
  if (provided < MPI_THREAD_SERIALIZED) abort_job("this MPI lacks MPI_THREAD_SERIALIZED");
  int ranks = 1;
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  std::unique_ptr<Transport> transport =
      ranks == 1 ? std::make_unique<LocalTransport>()
                 : make_mpi_transport(MPI_COMM_WORLD, timeout_seconds, abort_job);
  deadline.reset();

  const Session session(transport);
  int status = exit_failure;
  try {
    session.together([&] { check_launcher(ranks); });
    status = command(session);
  } catch (const SharedError& error) {
    if (session.first()) say_error(error.what());
    status = error.status;
  } catch (const std::exception& error) {
    abort_job(fmt::format("rank {}: {}", transport->rank(), text_of(error)));
  }
  std::cout.flush();
  transport->all_gather({});
  deadline.emplace(timeout_seconds + 4, "ending MPI");
  transport.reset();
  MPI_Finalize();
  return status;
}

/// Each rank's answer, or the first rank's error that there is.
std::vector<std::string> gather_answers(Transport& transport,
                                        const std::function<std::string()>& work) {
  std::string outcome;  // the exit status in one byte, then the answer or the error
  try {
    outcome = '\0' + work();
  } catch (const InputError& error) {
    outcome = char{exit_bad_input} + text_of(error);
  } catch (const std::exception& error) {
    outcome = char{exit_failure} + text_of(error);
  }
  std::vector<std::string> outcomes = transport.all_gather(outcome);
  for (size_t rank = 0; rank < outcomes.size(); ++rank) {
    const int status = static_cast<unsigned char>(outcomes[rank].front());
    outcomes[rank].erase(0, 1);
    if (status == 0) continue;
    throw SharedError(status, (rank == 0 ? "" : fmt::format("rank {}: ", rank)) + outcomes[rank]);
  }
  return outcomes;
}

}  // namespace

void Session::together(const std::function<void()>& work) const {
  gather_answers(transport(), [&] {
    work();
    return std::string();
  });
}

std::string Session::from_first(const std::function<std::string()>& work) const {
  return gather_answers(transport(), [&] { return first() ? work() : std::string(); }).front();
}

void Session::carry_device_tensors(DeviceSetup setup) const {
  setup.fatal = abort_job;
  *transport_ = make_device_transport(std::move(*transport_), std::move(setup));
}

void Session::check(const protocol::Stop& stop) const {
  using Reason = protocol::Stop::Reason;
  if (stop.reason == Reason::BadInput) throw SharedError(exit_bad_input, stop.text);
  if (stop.reason == Reason::Failed) throw SharedError(exit_failure, stop.text);
}

int in_session(const TopologyOptions& options,
               const std::function<int(const Session&, Topology)>& command) {
  // The topology states the timeout, but its errors must wait until the ranks can agree on them.
  Topology topology;
  std::exception_ptr error;
  try {
    topology = Topology::load(options.file, options.overrides);
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  return with_ranks(topology.supervisor.timeout_seconds, [&](const Session& session) {
    session.together([&] {
      if (error) std::rethrow_exception(error);
    });
    return command(session, topology);
  });
}

std::optional<int> launched_ranks() {
  for (const char* name : {"PMI_SIZE", "OMPI_COMM_WORLD_SIZE"}) {
    if (const char* ranks = std::getenv(name))
      return static_cast<int>(std::strtol(ranks, nullptr, 10));
  }
  return std::nullopt;
}

int refuse_command_line(const std::string& text) {
  return with_ranks(least_start_seconds,
                    [&](const Session&) -> int { throw SharedError(exit_bad_input, text); });
}

}  // namespace actorpp::cli
