#pragma once

#include <functional>
#include <memory>
#include <string>

#include "actorpp/topology.hpp"
#include "cli/commands.hpp"
#include "comm/device_setup.hpp"
#include "comm/transport.hpp"
#include "protocol/messages.hpp"

namespace actorpp::cli {

/// The ranks of a command, kept in step: an error on any ends all, and is printed once.
class Session {
 public:
  explicit Session(std::unique_ptr<Transport>& transport) : transport_(&transport) {}

  Transport& transport() const { return **transport_; }
  bool first() const { return transport().rank() == 0; }

  /// Every rank calls these. Anything that may throw belongs inside one.
  void together(const std::function<void()>& work) const;
  /// Only the first rank does the work, and all get its answer.
  std::string from_first(const std::function<std::string()>& work) const;
  /// From now on `transport` takes tensors on devices too.
  void carry_device_tensors(DeviceSetup setup) const;
  /// Ends the command if the job failed.
  void check(const protocol::Stop& stop) const;

 private:
  std::unique_ptr<Transport>* transport_;
};

/// Starts MPI, loads the topology, runs `command`, and ends MPI. Returns the exit status.
int in_session(const TopologyOptions& options,
               const std::function<int(const Session&, Topology)>& command);

/// How many ranks mpirun says that it started; empty without it.
std::optional<int> launched_ranks();

/// Prints a bad command line once, however many ranks were started with it.
int refuse_command_line(const std::string& text);

}  // namespace actorpp::cli
