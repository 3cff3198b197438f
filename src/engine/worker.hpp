#pragma once

#include <array>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "engine/engine.hpp"
#include "engine/feed.hpp"
#include "engine/operator_profiler.hpp"
#include "engine/predictions.hpp"
#include "engine/snapshot_keeper.hpp"
#include "protocol/stage_machine.hpp"

namespace actorpp {

/// Runs a stage machine's instructions on tensors.
class Worker {
 public:
  Worker(const Assignment& assignment, std::shared_ptr<const Placement> placement, int index,
         WorkerContext context, MemoryTracker& tracker);
  ~Worker();

  void receive(protocol::Envelope envelope) { machine_.receive(std::move(envelope)); }

  /// Runs one instruction, if one is ready, and says whether it did. A failure goes to the
  /// supervisor, and nothing runs after it.
  bool work();
  bool has_order() const { return machine_.upcoming() != nullptr; }

 private:
  std::unique_ptr<CommBackend> make_backend() const;
  WorkerGroup make_group(GroupKind kind) const;
  DataParallelGroups make_data_parallel_groups() const;
  void run(protocol::Task task);
  void run_until(const std::function<bool()>& done);
  void begin();
  void begin_passes(Mode mode, int64_t step);
  void begin_action(const Action& action);
  void end_action(const Action& action);
  void finish();

  // These read or change the weights and the optimizer's state.
  void prepare(const protocol::Prepare& order);
  void step_optimizer();
  void validate(const protocol::Verdict& verdict);
  void update(const protocol::Update& update, bool commits);
  void orthogonalize(const protocol::Update& update);
  void finish_snapshot();
  protocol::Payload read_local_shards(const protocol::Read& read);
  void save(int64_t step);
  void export_weights(const protocol::Export& order);

  void follow_trace(int64_t step);
  void report(const std::string& doing, const std::exception& error, bool bad_input = false) const;
  std::string where() const;

  const Layout& layout() const { return machine_.placement()->layout(); }
  template <class Kind>
  const Kind* order() const {
    return std::get_if<Kind>(&machine_.order());
  }

  /// Where forwards run, or backwards. Only an overlapped pair uses both at once.
  struct Direction {
    std::optional<Action> running;
    Values values;  // on their way through the action, and then its result
  };
  Direction& direction(bool backward) { return directions_[backward ? 1 : 0]; }
  Direction& direction(const Action& action) {
    return direction(action.kind != ActionKind::Forward);
  }

  const Assignment& assignment_;
  int index_;
  int stage_;
  WorkerContext context_;
  MemoryTracker& tracker_;
  Device& device_;
  std::unique_ptr<Stream> stream_;
  protocol::StageMachine machine_;
  std::unique_ptr<CommBackend> backend_;
  WorkerGroup tensor_group_;
  WorkerGroup context_group_;
  WorkerGroup expert_group_;
  DataParallelGroups data_parallel_groups_;
  StreamTimer timer_;
  std::optional<OperatorProfiler> profiler_;  // in a profiled step
  Engine engine_;
  bool failed_ = false;
  bool prepared_ = false;
  bool previewed_ = false;  // an update that is yet to be committed or rolled back
  std::optional<SnapshotKeeper> snapshots_;

  Context pass_context_;
  std::optional<Feed> feed_;
  std::map<StageInput, protocol::Envelope> received_;
  std::array<Direction, 2> directions_;
  // Of the span that is under way. In a pair, the action that ends second has what is left.
  StreamTimer::Stamp span_begin_;
  std::optional<double> input_sent_at_;
  Device::ProfilerRange span_range_;

  protocol::Done done_;
  std::vector<at::Tensor> losses_;  // by microbatch; these five are on their way to the host
  std::vector<at::Tensor> corrects_;
  std::vector<at::Tensor> balance_losses_;
  std::vector<at::Tensor> metrics_;
  at::Tensor squares_;
  PredictionCollector predictions_;
  ExpertCounter expert_counter_;
  std::vector<NormShard> norm_shards_;
  double idle_since_ = 0;
  double update_seconds_ = 0;  // of the last update that the device is known to have ended
  Device::ProfilerRange capture_;

  std::jthread checkpoint_writer_;  // last, so that it ends before what it uses
};

}  // namespace actorpp
