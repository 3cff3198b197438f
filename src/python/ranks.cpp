// What the package needs of MPI. A communicator crosses as its Fortran handle.
#include <chrono>
#include <thread>

#include "actorpp/front_end.hpp"
#include "actorpp/mpi.hpp"
#include "cli/launcher.hpp"
#include "python/binding.hpp"

namespace actorpp::python {
namespace {

bool mpi_runs() {
  int started = 0;
  int ended = 0;
  MPI_Initialized(&started);
  MPI_Finalized(&ended);
  return started != 0 && ended == 0;
}

std::pair<int, int> rank_and_size(int handle) {
  std::pair<int, int> place;
  MPI_Comm_rank(MPI_Comm_f2c(handle), &place.first);
  MPI_Comm_size(MPI_Comm_f2c(handle), &place.second);
  return place;
}

/// The world, if MPI runs or a launcher has started several of us, and whether this call began MPI.
std::pair<std::optional<int>, bool> join_world() {
  const std::optional<cli::Launcher> launcher = cli::launcher_of_several();
  int started = 0;
  MPI_Initialized(&started);
  if (started == 0 && !launcher) return {std::nullopt, false};
  int provided = 0;
  if (started == 0) MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &provided);
  if (!mpi_runs()) throw InputError("MPI has been finalized; make every Runtime before that");
  const int world = MPI_Comm_c2f(MPI_COMM_WORLD);
  if (launcher && rank_and_size(world).second == 1) {
    throw InputError(std::string(launcher->name) + " started several tasks, but " + versions().mpi +
                     " gives each a world of one. Start Python with that MPI's mpirun, or give "
                     "comm=MPI.COMM_SELF for a run in each");
  }
  return {world, started == 0};
}

bool has_same_ranks(int one, int other) {
  int result = MPI_UNEQUAL;
  MPI_Comm_compare(MPI_Comm_f2c(one), MPI_Comm_f2c(other), &result);
  return result != MPI_UNEQUAL;
}

/// MPI's own waits spin.
bool await_all(std::vector<MPI_Request>& requests, double seconds) {
  const auto start = std::chrono::steady_clock::now();
  for (int done = 0;; std::this_thread::sleep_for(std::chrono::milliseconds(2))) {
    MPI_Testall(static_cast<int>(requests.size()), requests.data(), &done, MPI_STATUSES_IGNORE);
    const std::chrono::duration<double> waited = std::chrono::steady_clock::now() - start;
    if (done != 0 || waited.count() > seconds) return done != 0;
  }
}

int duplicate(int handle) {
  MPI_Comm copy = MPI_COMM_NULL;
  std::vector<MPI_Request> request(1);
  MPI_Comm_idup(MPI_Comm_f2c(handle), &copy, request.data());
  await_all(request, HUGE_VAL);
  return MPI_Comm_c2f(copy);
}

/// For each communicator, every rank's number. Empty after `seconds`, when only an abort is left.
std::optional<std::vector<std::vector<int64_t>>> gather_numbers(const std::vector<int>& handles,
                                                                int64_t number, double seconds) {
  static std::vector<std::vector<int64_t>> numbers;  // MPI may write to them until the abort
  std::vector<MPI_Request> requests;
  for (const int handle : handles) {
    numbers.emplace_back(rank_and_size(handle).second, number);
    MPI_Iallgather(MPI_IN_PLACE, 1, MPI_INT64_T, numbers.back().data(), 1, MPI_INT64_T,
                   MPI_Comm_f2c(handle), &requests.emplace_back());
  }
  if (!await_all(requests, seconds)) return std::nullopt;
  return std::exchange(numbers, {});
}

}  // namespace

Communicator communicator_of(std::optional<int> handle) {
  return handle ? Communicator(MPI_Comm_f2c(*handle)) : Communicator();
}

void bind_ranks(py::module_& module) {
  module.def("mpi_runs", mpi_runs);
  module.def("join_world", join_world, WithoutGil());
  module.def("rank_and_size", rank_and_size);
  module.def("has_same_ranks", has_same_ranks);
  module.def("duplicate", duplicate, WithoutGil());
  module.def("gather_numbers", gather_numbers, WithoutGil());
  module.def("finalize", [] { MPI_Finalize(); }, WithoutGil());
  module.def("abort", [](int status) { MPI_Abort(MPI_COMM_WORLD, status); });
}

}  // namespace actorpp::python
