#pragma once

#include <array>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "sim/virtual_cluster.hpp"
#include "tests/protocol/toy_stage.hpp"

namespace actorpp::testing {

/// What outlives a crash.
struct ToyDisk {
  struct Checkpoint {
    protocol::Progress progress;
    ToyWeights weights;
  };
  std::map<std::string, ToyWeights> parts;    // durable, but where no reader looks
  std::map<int64_t, Checkpoint> checkpoints;  // by step
  std::optional<ToyWeights> exported;
  std::optional<Checkpoint> snapshot;  // the newest whole one
};

struct ToySetup {
  Topology topology;
  Layout layout;
  protocol::Job job;  // its start comes from the disk
  Disturbance disturbance;
  bool random_moves = false;
  protocol::Request request;
  Backend backend = Backend::Messages;  // whose programs the stages run
  bool counts_traffic = false;
};

/// What one rank has sent and received.
struct ToyTraffic {
  int64_t messages = 0;
  int64_t bytes = 0;  // without the tensors
};

/// The toy model's job under the real state machines. It resumes from `disk`, and throws as soon as
/// a promise of the protocol is broken. `unsplit` is what it must agree with.
class ToyJob final : private VirtualWork {
 public:
  ToyJob(const ModelSpec& model, const ToyHistory& unsplit, ToySetup setup, ToyDisk& disk);

  bool advance() { return cluster_.advance(); }
  void run();
  void interrupt();
  /// The rank sends, hears and writes no more. The others go on.
  void kill(int rank) { dead_rank_ = rank; }

  std::vector<protocol::Reply> replies;  // as they reach the ranks
  std::vector<Event> events;
  std::map<std::array<int64_t, 3>, uint64_t> sum_orders;  // by update, bucket and shard
  int steps_ahead = 0;
  int abandoned_steps = 0;
  mutable std::map<int, ToyTraffic> traffic;  // by rank

 private:
  double run(VirtualCluster& cluster, int worker, protocol::Task& task) override;
  void carry_out(VirtualCluster& cluster, const protocol::Command& command) override;
  double travel_seconds(protocol::Address from, const protocol::Envelope& envelope) const override;
  double reduction_seconds(const protocol::Envelope& envelope) const override;
  bool reduction_overlaps() const override { return setup_.disturbance.seed % 2 == 0; }

  protocol::Job resumed_job();
  void save(int worker, int64_t step);
  void note_update(int worker, const protocol::Update& update);
  void retire(int keep);
  void publish(const protocol::Publish& publish);
  void check(const Event& event) const;
  /// Does something slow on a rank, unless that dies first.
  void later(protocol::Address doer, std::function<void()> deed);
  bool dead(protocol::Address address) const;

  const ModelSpec& model_;
  const ToyHistory& unsplit_;
  ToySetup setup_;
  ToyDisk& disk_;
  Dice dice_;
  int dead_rank_ = -1;
  int unwritten_parts_ = 0;
  ToyWeights exporting_;
  ToyWeights snapshotting_;
  int snapshot_parts_ = 0;
  VirtualCluster cluster_;
  std::deque<ToyStage> stages_;  // by worker
};

template <class Kind>
std::vector<Kind> events_of(const std::vector<Event>& events) {
  std::vector<Kind> found;
  for (const Event& event : events) {
    if (const auto* kind = std::get_if<Kind>(&event)) found.push_back(*kind);
  }
  return found;
}

}  // namespace actorpp::testing
