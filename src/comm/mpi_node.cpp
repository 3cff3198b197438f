#include "comm/mpi_node.hpp"

#include <sched.h>

#include <algorithm>
#include <chrono>
#include <limits>
#include <new>
#include <thread>
#include <vector>

#include "base/cgroup.hpp"
#include "comm/mpi_calls.hpp"
#include "comm/transport.hpp"

namespace actorpp {
namespace {

// A cache line or two each, so that ringing one bell does not disturb the next.
constexpr int doorbell_bytes = 128;
constexpr int clock_round_trips = 8;

double receive_time(int from, MPI_Comm communicator) {
  double time = 0;
  MPI_Request request = MPI_REQUEST_NULL;
  check_mpi(MPI_Irecv(&time, 1, MPI_DOUBLE, from, 0, communicator, &request));
  await_mpi(request);
  return time;
}

void send_time(double time, int to, MPI_Comm communicator) {
  MPI_Request request = MPI_REQUEST_NULL;
  check_mpi(MPI_Isend(&time, 1, MPI_DOUBLE, to, 0, communicator, &request));
  await_mpi(request);
}

double count_cores(MPI_Comm node) {
  cpu_set_t cores{};
  sched_getaffinity(0, sizeof cores, &cores);
  MPI_Request request = MPI_REQUEST_NULL;
  check_mpi(MPI_Iallreduce(MPI_IN_PLACE, &cores, sizeof cores, MPI_BYTE, MPI_BOR, node, &request));
  await_mpi(request);
  return std::min<double>(CPU_COUNT(&cores), cgroup_limits().cores);
}

/// Each node's first rank asks rank 0 the time, and believes the quickest round trip.
double agree_on_origin(MPI_Comm communicator, int rank, int ranks_here, int ranks) {
  double origin = steady_seconds();
  if (rank == 0) {
    for (int served = ranks_here; served < ranks;) {
      MPI_Status asker{};
      poll_until([&] {
        int found = 0;
        check_mpi(MPI_Iprobe(MPI_ANY_SOURCE, 0, communicator, &found, &asker));
        return found != 0;
      });
      double ranks_there = 0;
      for (int trip = 0; trip < clock_round_trips; ++trip) {
        ranks_there = receive_time(asker.MPI_SOURCE, communicator);
        send_time(steady_seconds() - origin, asker.MPI_SOURCE, communicator);
      }
      served += static_cast<int>(ranks_there);
    }
    return origin;
  }
  double quickest = std::numeric_limits<double>::infinity();
  for (int trip = 0; trip < clock_round_trips; ++trip) {
    const double asked = steady_seconds();
    send_time(ranks_here, 0, communicator);
    const double job_time = receive_time(0, communicator);
    if (const double took = steady_seconds() - asked; took < quickest) {
      quickest = took;
      origin = asked + took / 2 - job_time;
    }
  }
  return origin;
}

/// In these, MPI_Finalize hangs over UCX's TCP when a rank has to flush a connection whose peer has
/// already closed its own.
bool finalize_may_hang() {
  const std::string version = mpi_version();
  return version.starts_with("MPICH 4.0") || version.starts_with("MPICH 4.1");
}

/// Every rank gets something to flush on each connection, and all stop answering before any begins.
/// Beside its `peers`, MPI's collectives have connected it to neighbours, and at powers of two.
void even_out_connections(MPI_Comm communicator, int ranks, std::set<int> peers) {
  constexpr int neighbours = 8;
  int rank = 0;
  check_mpi(MPI_Comm_rank(communicator, &rank));
  for (int distance = 1; distance < ranks; distance += distance < neighbours ? 1 : distance) {
    peers.insert({(rank + distance) % ranks, (rank + ranks - distance) % ranks});
  }
  const char sent = 0;
  std::vector<char> received(peers.size());
  std::vector<MPI_Request> requests;
  for (char* into = received.data(); const int other : peers) {
    check_mpi(MPI_Irecv(into++, 1, MPI_CHAR, other, 0, communicator, &requests.emplace_back()));
    check_mpi(MPI_Isend(&sent, 1, MPI_CHAR, other, 0, communicator, &requests.emplace_back()));
  }
  for (const MPI_Request request : requests) await_mpi(request);
  std::this_thread::sleep_for(std::chrono::milliseconds(200));
}

}  // namespace

double poll_pause_seconds(double waited_seconds) {
  return std::clamp(waited_seconds / 8, 20e-6, 2e-3);
}

void poll_until(const std::function<bool()>& done) {
  const double start = steady_seconds();
  while (!done()) {
    std::this_thread::sleep_for(
        std::chrono::duration<double>(poll_pause_seconds(steady_seconds() - start)));
  }
}

MpiNode::MpiNode(MPI_Comm communicator) : communicator_(communicator) {
  int rank = 0;
  int ranks = 0;
  check_mpi(MPI_Comm_rank(communicator, &rank));
  check_mpi(MPI_Comm_size(communicator, &ranks));
  MPI_Comm node = MPI_COMM_NULL;
  check_mpi(MPI_Comm_split_type(communicator, MPI_COMM_TYPE_SHARED, rank, MPI_INFO_NULL, &node));
  int ranks_here = 0;
  check_mpi(MPI_Comm_size(node, &ranks_here));

  void* memory = nullptr;
  check_mpi(MPI_Win_allocate_shared(doorbell_bytes, 1, MPI_INFO_NULL, node,
                                    static_cast<void*>(&memory), &window_));
  new (memory) Doorbell;

  // After this exchange every bell is made.
  std::vector<int> neighbours(ranks_here);
  MPI_Request request = MPI_REQUEST_NULL;
  check_mpi(MPI_Iallgather(&rank, 1, MPI_INT, neighbours.data(), 1, MPI_INT, node, &request));
  await_mpi(request);
  for (int index = 0; index < ranks_here; ++index) {
    MPI_Aint size = 0;
    int unit = 0;
    check_mpi(MPI_Win_shared_query(window_, index, &size, &unit, static_cast<void*>(&memory)));
    doorbells_[neighbours[index]] = static_cast<Doorbell*>(memory);
  }

  if (rank == neighbours.front()) {
    clock_origin_ = agree_on_origin(communicator, rank, ranks_here, ranks);
  }
  check_mpi(MPI_Ibcast(&clock_origin_, 1, MPI_DOUBLE, 0, node, &request));
  await_mpi(request);
  cores_ = count_cores(node);
  check_mpi(MPI_Comm_free(&node));

  // No parcel may be sent while rank 0 still takes any message for a question about the time.
  check_mpi(MPI_Ibarrier(communicator, &request));
  await_mpi(request);
}

// NOLINTNEXTLINE(bugprone-exception-escape): the other ranks would wait for this one for good
MpiNode::~MpiNode() {
  check_mpi(MPI_Win_free(&window_));
  int job_ranks = 0;
  check_mpi(MPI_Comm_size(communicator_, &job_ranks));
  if (ranks() < job_ranks && finalize_may_hang())
    even_out_connections(communicator_, job_ranks, peers_);
}

Doorbell* MpiNode::doorbell(int rank) const {
  const auto found = doorbells_.find(rank);
  return found == doorbells_.end() ? nullptr : found->second;
}

}  // namespace actorpp
