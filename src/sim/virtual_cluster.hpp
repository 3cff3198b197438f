#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <random>
#include <set>
#include <utility>
#include <vector>

#include "protocol/collective.hpp"
#include "protocol/group_machine.hpp"
#include "protocol/stage_machine.hpp"
#include "protocol/supervisor_machine.hpp"

namespace actorpp {

class VirtualCluster;

/// An OrderedCollective on stand-ins for tensors, each of which is a payload by itself.
template <class Ops>
class VirtualCollective final : public protocol::BackgroundCollective {
 public:
  using Tensor = typename Ops::Tensor;

  VirtualCollective(protocol::CollectiveCall<Tensor> call, int rank)
      : ordered_(std::move(call), rank) {}

  bool done() const override { return ordered_.done(); }
  const protocol::Round& round() const override { return ordered_.round(); }
  protocol::Payload outgoing(const protocol::Route& route) override {
    return std::make_shared<Tensor>(ordered_.outgoing(route));
  }
  void take(std::vector<protocol::Payload> arrived) override {
    std::vector<Tensor> tensors;
    tensors.reserve(arrived.size());
    for (const protocol::Payload& each : arrived)
      tensors.push_back(*static_cast<Tensor*>(each.get()));
    ordered_.take(std::move(tensors));
  }

 private:
  protocol::OrderedCollective<Ops> ordered_;
};

/// What stands in for tensors, links and disks under the state machines.
class VirtualWork {
 public:
  virtual ~VirtualWork() = default;

  /// Does an instruction as it starts, and returns the seconds that it takes.
  virtual double run(VirtualCluster& cluster, int worker, protocol::Task& task) = 0;
  /// Does what the supervisor commands, except for envelopes to stages and groups.
  virtual void carry_out(VirtualCluster& cluster, const protocol::Command& command) = 0;

  /// Infinity loses the message.
  virtual double travel_seconds(protocol::Address from,
                                const protocol::Envelope& envelope) const = 0;
  /// How long a replica group's member works on a message.
  virtual double reduction_seconds(const protocol::Envelope& envelope) const = 0;
  /// Whether its stage can compute meanwhile.
  virtual bool reduction_overlaps() const = 0;
};

/// An unkind network. One seed always gives one run.
struct Disturbance {
  uint64_t seed = 0;
  double max_delay_seconds = 0;  // added at random to each message
  bool reorder = false;          // a message may overtake an earlier one between the same ranks
  bool blocking_sends = false;   // a sender waits until the receiver's rank has the message
};

/// Drives a job's state machines on a virtual clock, as the actors do on a real one. Every
/// client makes the one request.
class VirtualCluster {
 public:
  VirtualCluster(const Topology& topology, const std::shared_ptr<const Placement>& placement,
                 protocol::Job job, VirtualWork& work, Disturbance disturbance = {},
                 const protocol::Request& request = {}, Backend backend = Backend::Messages);
  VirtualCluster(const VirtualCluster&) = delete;
  VirtualCluster& operator=(const VirtualCluster&) = delete;

  /// Lets the next thing happen. False if nothing is left.
  bool advance();

  double now() const { return now_; }
  const protocol::StageMachine& stage(int worker) const { return workers_[worker].stage; }

  void after(double seconds, std::function<void()> event);
  void send(protocol::Address from, protocol::Envelope envelope);

  /// Starts the collective of the Unshard or the ReduceGradient that `worker` is running, `delay`
  /// seconds from now. The instruction that waits for it starts only once it has ended.
  template <class Ops>
  void start(int worker, const GroupSpec& group,
             const protocol::CollectiveCall<typename Ops::Tensor>& call, double delay = 0) {
    const auto collective = std::make_shared<VirtualCollective<Ops>>(call, group.rank);
    collective->workers = group.workers;
    start(worker, group, call.kind, collective, delay);
  }

 private:
  struct Worker {
    protocol::StageMachine stage;
    protocol::GroupMachine group;
    bool stage_active = false;  // an instruction or a wake-up is pending
    std::optional<protocol::Task> task;
    std::map<std::pair<GroupId, int>, int64_t> collectives;  // started, by group and rank there
    std::deque<protocol::CollectiveTag> gathers;
    std::map<int, protocol::CollectiveTag> reductions;  // by number
    std::set<protocol::CollectiveTag> ended;
    double stage_free_at = 0;
    double group_free_at = 0;
  };
  struct Pending {
    double time = 0;
    uint64_t sequence = 0;
    std::function<void()> event;

    bool operator>(const Pending& other) const {
      return time != other.time ? time > other.time : sequence > other.sequence;
    }
  };

  void at(double time, std::function<void()> event);
  void deliver(protocol::Envelope envelope);
  void reduce(protocol::Envelope envelope);
  void start_next_task(int worker);
  void start(int worker, const GroupSpec& group, protocol::CollectiveKind kind,
             const std::shared_ptr<protocol::BackgroundCollective>& collective, double delay);
  /// Whether the collectives that the worker's task waits for have ended. If so, it forgets them.
  static bool collect(Worker& worker);
  void obey(std::vector<protocol::Command> commands);

  std::shared_ptr<const Placement> placement_;
  VirtualWork& work_;
  Disturbance disturbance_;
  std::mt19937_64 random_;
  protocol::SupervisorMachine supervisor_;
  std::vector<Worker> workers_;
  std::map<std::pair<int, int>, double> last_arrival_;  // by sending and receiving rank

  double now_ = 0;
  uint64_t sequence_ = 0;
  std::vector<Pending> pending_;  // a heap, soonest first
};

}  // namespace actorpp
