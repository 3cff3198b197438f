#pragma once

#include <chrono>
#include <list>
#include <optional>
#include <string>
#include <vector>

#include "cli/mpi_job.hpp"

// Finding out how many ranks mpirun can start now, and where.
namespace actorpp::cli {

struct Allocation {
  int ranks = 0;
  std::vector<std::string> mpirun_arguments;  // with only the hosts that answer

  bool operator==(const Allocation&) const = default;
};

/// Has mpirun start `true`: on each host that its arguments list, and then on as many ranks as
/// those hosts have room for, or else on fewer. It never waits.
class HostProbe {
 public:
  /// Throws InputError if a host file cannot be read, or is empty.
  HostProbe(std::vector<std::string> mpirun_arguments, int most_ranks, int least_ranks,
            double timeout_seconds);

  /// Once it is known. It has no ranks if not even `least_ranks` start.
  std::optional<Allocation> result();

 private:
  struct Host {
    std::string name;
    int slots = 0;
  };

  void take_hosts();
  void start(const std::vector<Host>& hosts, int ranks);
  std::vector<std::string> arguments_for(const std::vector<Host>& hosts) const;

  std::vector<std::string> arguments_;  // without the hosts
  std::vector<Host> hosts_;
  int ranks_;
  int least_ranks_;
  std::chrono::duration<double> timeout_;
  bool knows_hosts_ = false;
  std::list<MpiJob> jobs_;
  std::chrono::steady_clock::time_point started_at_;
};

}  // namespace actorpp::cli
