#pragma once

#include <array>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "sim/virtual_cluster.hpp"
#include "tests/protocol/toy_model.hpp"

namespace actorpp::testing {

/// Cheaper than an assertion, in code that runs millions of times.
inline void require(bool condition, const char* promise) {
  if (!condition) throw std::logic_error(std::string("broken: ") + promise);
}

/// One element of a gradient. `order` is a hash of the order of its sum, as rounding would be.
struct Summand {
  uint64_t value = 0;
  uint64_t order = 0;
  void add(const Summand& other) { *this = {value + other.value, mix(order) + other.order}; }
};

/// A view, so that whoever reads too late sees what was written since.
struct ToyTensor {
  std::shared_ptr<std::vector<Summand>> storage;
  Range range;

  Summand& operator[](int64_t index) const { return storage->at(range.first + index); }
};

/// Runs one worker's instructions on the toy model, and checks each against what a stage may be
/// asked to do.
class ToyStage {
 public:
  /// It starts from the unsplit model's weights of `step`.
  ToyStage(int worker, VirtualCluster& cluster, const ToyHistory& unsplit, int64_t step,
           int64_t batch_size);

  void run(const protocol::Task& task);

  /// What this worker, and no other, saves.
  ToyWeights part_to_save() const;
  /// By bucket, a hash of the order in which the last update's gradient was summed.
  const std::map<int, uint64_t>& last_sum_orders() const { return last_sum_orders_; }
  const Sharding& sharding() const { return machine().sharding(); }

 private:
  using Use = std::pair<int, int>;  // a bucket and a layer
  struct Saved {
    Numbers input;
    Numbers gradient;
  };

  const protocol::StageMachine& machine() const { return cluster_.stage(worker_); }
  const Placement& placement() const { return *machine().placement(); }
  const ToyWeights& true_weights() const { return unsplit_.weights.at(step_); }
  void send(protocol::Envelope envelope);
  std::vector<Range> own_shards(int bucket) const;
  /// With zeros outside this worker's shards.
  ToyBucket own_part(int bucket, const ToyBucket& whole) const;

  void begin();
  void begin_action(const Action& action);
  void compute(const Compute& compute);
  void check_weights(int layer, ActionKind kind);
  void write_gradients(int layer, const Saved& saved);
  void unshard(const Unshard& unshard);
  void wait_unshard(const WaitUnshard& wait);
  void reduce(const ReduceGradient& reduce);
  ToyTensor gradient(Use use);
  ToyTensor gradient_shard(FsdpUnit unit, int layer);
  void note_norm();
  void preview();
  void validate(const protocol::Verdict& verdict);
  void update(const protocol::Update& update);
  void step_weights(int64_t update);
  void clear_gradients();
  Numbers& values(const Action& action) { return values_[action.kind != ActionKind::Forward]; }
  void finish();

  int worker_;
  int stage_;
  VirtualCluster& cluster_;
  const ToyHistory& unsplit_;
  int64_t step_;
  int64_t batch_size_;

  ToyWeights weights_;                 // the own shards
  std::optional<ToyWeights> settled_;  // while those are a preview
  std::set<FsdpUnit> whole_;           // units of which this worker has all shards, and fresh
  std::set<FsdpUnit> rows_owed_;       // to the last layer that ran
  std::deque<ToyTensor> unsharding_;   // in order
  std::map<Use, ToyTensor> gradients_;
  std::map<Use, Numbers> written_;  // by the last W, where the gradient is sharded
  std::set<FsdpUnit> allocated_;
  std::map<int, uint64_t> last_sum_orders_;

  Numbers samples_;
  std::array<Numbers, 2> values_;  // of the last forward and the last backward
  std::map<StageInput, Numbers> received_;
  std::map<std::pair<int, int>, Saved> saved_;  // by layer and microbatch
  std::map<int, Numbers> outputs_;              // by microbatch
  size_t most_waiting_inputs_ = 0;
  size_t actions_done_ = 0;
  protocol::Done done_;
};

}  // namespace actorpp::testing
