#pragma once

#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

namespace actorpp::cli {

/// One start of `mpirun`, and all that it starts on this node. Nothing of it outlives this object.
class MpiJob {
 public:
  enum class Kind : uint8_t {
    Plain,
    Spare,  // its first rank waits for a line on standard input
    Probe,  // its output is dropped
  };

  /// Throws InputError if the command cannot be run.
  explicit MpiJob(std::vector<std::string> command, Kind kind = Kind::Plain);
  MpiJob(const MpiJob&) = delete;
  MpiJob& operator=(const MpiJob&) = delete;
  ~MpiJob();

  /// Empty while `mpirun` runs.
  std::optional<int> exit_status();
  void pass_on(int signal) const;
  /// Lets a spare start.
  void release() const;
  /// One of the job's processes that a signal has stopped.
  std::optional<pid_t> stopped_process() const;

 private:
  /// The roots of the processes that are not this job's.
  std::set<pid_t> others() const;

  pid_t mpirun_ = 0;
  int input_ = -1;  // of a spare
  std::optional<int> exit_status_;
};

}  // namespace actorpp::cli
