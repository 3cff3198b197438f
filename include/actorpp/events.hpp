#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "actorpp/schedule.hpp"

namespace actorpp {

/// One layer's seconds in a step, summed over its microbatches. Recomputing counts as B.
struct LayerSeconds {
  int layer = 0;
  double forward = 0;
  double backward_input = 0;  // all of a fused backward
  double backward_weight = 0;
};

/// The most bytes that one worker has held of each kind.
struct HeldBytes {
  int64_t parameters = 0;
  int64_t gradients = 0;
  int64_t optimizer = 0;
  int64_t offloaded = 0;  // in the host's memory, and in none of the above
};

/// One operator's calls in a step.
struct OperatorSeconds {
  std::string name;
  int64_t calls = 0;
  double seconds = 0;
  double flops = 0;  // of its matrix products
  double bytes = 0;  // of its operands and results
};

/// The tokens that one layer's router sent to each of its experts in a step.
struct ExpertLoad {
  int layer = 0;
  std::vector<int64_t> tokens;
};

/// What one worker measured in one step.
struct WorkerProfile {
  double compute_seconds = 0;     // F, B and W
  double transfer_seconds = 0;    // idle while its next input was on its way
  double update_seconds = 0;      // the optimizer. The rest of the step is waiting
  int64_t peak_memory_bytes = 0;  // of its rank
  std::vector<LayerSeconds> layers;
  std::vector<Span> spans;  // only in traced steps, the first measured step and the last
  HeldBytes held;
  std::vector<OperatorSeconds> operators;  // only in the steps of output.profile
};

struct StartEvent {
  int ranks = 1;
  std::vector<int64_t> pids;
  int stages = 1;
  int replicas = 1;
  std::vector<int> layers;
  int tensor = 1;
  int sequence = 1;
  int expert = 1;
};

struct ResumeEvent {
  int64_t step = 0;
};

/// One of an Objective's figures, averaged as its loss is.
struct Metric {
  std::string name;
  double value = 0;
};

struct StepEvent {
  int64_t step = 0;
  double loss = 0;  // NaN if no token was scored
  double grad_norm = 0;
  double lr = 0;
  int64_t tokens = 0;        // scored
  int64_t input_tokens = 0;  // computed on
  double seconds = 0;
  bool skipped = false;
  std::vector<WorkerProfile> workers;
  std::optional<double> loss_scale;  // in fp16: the one that this step used
  std::vector<ExpertLoad> expert_load;
  std::optional<double> balance_loss;  // moe.balance = "sample": before the coefficient
  std::vector<Metric> metrics;
};

struct EvalEvent {
  int64_t step = 0;
  double loss = 0;
  double perplexity = 0;  // NaN under an Objective
  double accuracy = 0;
  int64_t tokens = 0;
  std::vector<Metric> metrics;
};

/// What the model made of one sample in an evaluation.
struct Prediction {
  int64_t step = 0;
  int64_t index = 0;                 // of the sample in the data, or in the batch
  double loss = 0;                   // the mean over its scored tokens; NaN if it has none
  std::vector<int64_t> labels;       // the scored tokens, in order
  std::vector<int64_t> predictions;  // the likeliest token in the place of each
};

struct RebalanceEvent {
  int64_t step = 0;
  std::vector<int> from;
  std::vector<int> to;
  double seconds = 0;
};

/// Sent once the checkpoint is published. `seconds` is how long training stalled for it.
struct CheckpointEvent {
  int64_t step = 0;
  double seconds = 0;
};

struct EndEvent {
  int64_t step = 0;
  bool interrupted = false;                // by a signal
  std::vector<int64_t> peak_memory_bytes;  // by rank
  std::vector<HeldBytes> held;             // by worker
  bool stopped_early = false;              // by train.patience
};

using Event = std::variant<StartEvent, ResumeEvent, StepEvent, EvalEvent, RebalanceEvent,
                           CheckpointEvent, EndEvent>;

/// Where library code sends a line that the user should see.
using Notify = std::function<void(const std::string& line)>;

}  // namespace actorpp
