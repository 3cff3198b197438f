#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "actorpp/events.hpp"
#include "actorpp/topology.hpp"
#include "mesh/layout.hpp"
#include "protocol/callers.hpp"
#include "protocol/messages.hpp"
#include "protocol/run_ahead.hpp"
#include "protocol/stall_detector.hpp"

namespace actorpp {

/// Sees every step. Answers with the layout to move to, in which only `blocks` and `recompute`
/// differ, when the gain over the steps left repays the move.
using RebalancePolicy = std::function<std::optional<Layout>(const Layout& current, const StepEvent&,
                                                            int64_t steps_left)>;

}  // namespace actorpp

namespace actorpp::protocol {

/// Sees every step, and answers with another offload where the measured memory calls for one.
using OffloadPolicy = std::function<std::optional<Topology::Offload>(const StepEvent&)>;

/// This many non-finite steps in a row end a run.
inline constexpr int max_non_finite_steps = 20;

/// What the supervisor knows before the first request.
struct Job {
  Progress start;
  int64_t eval_samples = 0;
  RebalancePolicy rebalance;          // may be empty
  std::vector<int64_t> stop_tokens;   // each ends a generation
  std::optional<StartEvent> opening;  // announced before the first request that is part of the run
  OffloadPolicy correct_offload;      // may be empty
  std::optional<int64_t> short_positions;           // as in ModelSpec
  std::optional<std::vector<std::string>> metrics;  // their names, if there is an Objective
  /// Where `start` is a snapshot's: the step of the newest checkpoint, or 0.
  std::optional<int64_t> checkpoint_before_snapshot;
};

// What the supervisor's shell does, besides sending envelopes and passing on events.

/// Make the saved parts a checkpoint, at leisure, and then send the supervisor Published.
struct Publish {
  Progress progress;
  std::vector<std::string> receipts;  // by worker
  int keep = 0;                       // checkpoints that stay once it is published
};
/// Apply checkpoint.keep to the checkpoints up to that step's, at leisure.
struct Retire {
  int64_t step = 0;
};
/// That step's checkpoint is published, and is the best.
struct KeepBest {
  int64_t step = 0;
};
struct BeginExport {};
/// Index the slices that the workers have written, for them to join.
struct IndexExport {
  std::vector<std::string> receipts;  // by worker
};
struct FinishExport {
  int64_t step = 0;
};
/// A worker is stuck, so the job cannot end in order.
struct Abort {
  std::string text;
};
using Command = std::variant<Envelope, Event, Publish, Retire, KeepBest, BeginExport, IndexExport,
                             FinishExport, Abort>;

/// Serves the clients' requests, each as a sequence of orders, and every worker answers one order
/// before the next is given, unless that is a step that runs ahead. Carry out the commands in the
/// order in which they come.
class SupervisorMachine {
 public:
  /// `topology.train.steps` is resolved.
  SupervisorMachine(Topology topology, Layout layout, Job job);

  std::vector<Command> receive(Message message, double now);

 private:
  struct PendingCheckpoint {
    Publish publish;
    int parts = 0;
    std::optional<double> stall_seconds;  // known once every stage has its copy
  };

  void take(Call call);
  void plan_request();
  void plan_closing();
  void advance();
  void reply_when_settled();
  Train step_after(const Progress& progress) const;
  Evaluate evaluation_from(int64_t sample) const;
  int64_t samples_to_evaluate() const;
  bool evaluates_handed() const;
  bool wants_spans(int64_t step) const;
  bool wants_operators(int64_t step) const;
  EndEvent end_event() const;

  void give(Order order);
  void answered();
  void plan_update();
  Update plain_update(int64_t step) const;
  Progress progress_after(const Update& update, int64_t samples, bool scored) const;
  void end_step(const Update& update);
  void run_ahead_if_sound();
  void give_verdict(const Update& update);
  void tell_stages(const Message& message);
  void await_snapshot_of(const Update& update);
  void catch_up_with_snapshot();
  void publish_if_whole();
  void retire_if_sound();
  void plan_checkpoint_and_evaluation(bool saves, bool evaluates);
  void judge(const EvalEvent& evaluation);
  void keep_best_if_published();
  int checkpoints_to_keep() const;
  void stop_diverged();
  void announce(const Event& event);
  void stop(Stop::Reason reason, const std::string& text);

  void conclude(const Prepare&);
  void conclude(const Train& train);
  void conclude(const Update& update);
  void conclude(const Evaluate& evaluate);
  void conclude(const Decode& decode);
  void conclude(const Save&);
  void conclude(const Move& move);
  void conclude(const Export&);
  void conclude(const Read&) {}
  void conclude(const SetOffload&) {}

  static bool due(int64_t step, int64_t every) { return every > 0 && step % every == 0; }
  bool evaluates_after(int64_t step) const {
    return due(step, topology_.train.eval_every) && job_.eval_samples > 0;
  }
  Tally total() const;
  double mean_of(double sum, const Tally& tally) const;
  std::vector<Metric> metrics_of(const Tally& tally) const;
  bool tracks_best() const {
    return topology_.checkpoint.keep_best || topology_.train.patience > 0;
  }
  bool stops_early() const {
    return progress_.best.exhausts(topology_.train.patience) &&
           progress_.step < topology_.train.steps;
  }
  bool interrupted() const {
    return signalled_ && progress_.step < topology_.train.steps && !stops_early();
  }

  Topology topology_;
  Layout layout_;
  Job job_;
  Progress progress_;

  Callers callers_;
  StallDetector stalls_;
  std::optional<Request> request_;  // the one that is being served
  Reply reply_;
  std::optional<std::string> farewell_;  // of the first client that left

  std::deque<Order> agenda_;
  std::optional<Order> order_;  // the one that is being carried out
  int unanswered_ = 0;
  std::vector<Done> answers_;  // by worker
  std::vector<Command> commands_;

  RunAheadPolicy run_ahead_;
  std::optional<Train> ahead_;  // from when it is given until its Verdict
  bool abandoning_ = false;     // the order that is being carried out

  int unsnapshotted_ = 0;      // the parts that the newest snapshot lacks
  int64_t snapshot_step_ = 0;  // its step

  StepEvent step_;
  int64_t samples_taken_ = 0;  // from the data, by this step
  Tally evaluated_;
  std::optional<int64_t> evaluated_step_;
  std::optional<PendingCheckpoint> checkpoint_;
  std::optional<int64_t> saved_step_;
  std::optional<int64_t> untried_step_;  // of a checkpoint that `keep` waits to see trained on
  int64_t last_finite_step_ = 0;
  int non_finite_steps_ = 0;
  std::optional<bool> prepared_reference_;  // as in the last Prepare
  bool best_is_unmarked_ = false;
  bool signalled_ = false;
  bool closing_ = false;
  bool stopped_ = false;
  bool left_by_exception_ = false;

  double now_ = 0;
  double order_given_at_ = 0;
  double last_step_ended_at_ = 0;
};

}  // namespace actorpp::protocol
