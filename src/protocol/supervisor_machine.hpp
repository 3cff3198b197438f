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
#include "protocol/best_evaluation.hpp"
#include "protocol/callers.hpp"
#include "protocol/loss_scale.hpp"
#include "protocol/messages.hpp"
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

struct Progress {
  int64_t step = 0;
  int64_t updates = 0;                  // steps that were not skipped
  int64_t cursor = 0;                   // samples taken
  std::optional<LossScale> loss_scale;  // only in fp16, where the supervisor starts one
  BestEvaluation best;
};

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
struct FinishExport {
  int64_t step = 0;
};
/// A worker is stuck, so the job cannot end in order.
struct Abort {
  std::string text;
};
using Command =
    std::variant<Envelope, Event, Publish, Retire, KeepBest, BeginExport, FinishExport, Abort>;

/// Serves the clients' requests, each as a sequence of orders, and every worker answers one order
/// before the next is given. Carry out the commands in the order in which they come.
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
  Train next_step() const;
  Evaluate evaluation_from(int64_t sample) const;
  int64_t samples_to_evaluate() const;
  bool evaluates_handed() const;
  bool wants_spans(int64_t step) const;
  bool wants_operators(int64_t step) const;
  EndEvent end_event() const;

  void give(Order order);
  void answered();
  void plan_update();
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

  double now_ = 0;
  double order_given_at_ = 0;
  double last_step_ended_at_ = 0;
};

}  // namespace actorpp::protocol
