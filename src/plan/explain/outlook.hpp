#pragma once

#include <cstdint>
#include <optional>

#include "actorpp/topology.hpp"
#include "cost/hardware.hpp"
#include "spec/model_spec.hpp"

// What a whole run amounts to: its steps, its speed and its disk.
namespace actorpp {

/// `train.steps`, or what `train.epochs` makes of `samples`, which is empty if there is no training
/// data. Throws InputError.
int64_t steps_of_run(const Topology& topology, std::optional<int64_t> samples);

/// The model's own work on one sample of `data.seq_len` tokens: recomputing does not count.
double sample_flops(const ModelSpec& model);

double input_tokens_per_second(const Topology& topology, double step_seconds);

/// MFU: the model's own work as a fraction of the devices' dense peak, which for fp8 is that of
/// bf16. Empty if the peak is unknown.
std::optional<double> flops_utilization(const Topology& topology, const ModelSpec& model,
                                        const Hardware& hardware, int devices, double step_seconds);

struct DiskUse {
  double checkpoint_bytes = 0;  // of one; 0 if none is written
  int64_t checkpoints = 0;      // the most at once, with the one that is being written
  double export_bytes = 0;
};

DiskUse disk_use(const Topology& topology, const ModelSpec& model, std::optional<int64_t> steps);

/// Throws InputError if keys go by the evaluation's loss, and the run has no data for one.
void require_evaluation(const Topology& topology, bool has_eval_data);

}  // namespace actorpp
