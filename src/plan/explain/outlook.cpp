#include "plan/explain/outlook.hpp"

#include <algorithm>
#include <cmath>

#include "cost/costs.hpp"

namespace actorpp {

int64_t steps_of_run(const Topology& topology, std::optional<int64_t> samples) {
  if (!topology.train.epochs) return topology.train.steps;
  if (topology.data.random) {
    topology.refuse("train.epochs", "random data has no epochs; give train.steps");
  }
  if (!samples) {
    topology.refuse("train.epochs", "there is no training data to count; give train.steps");
  }
  // Without the slack, 1.1 epochs of 100 samples would be a little more than 110.
  const double steps = *topology.train.epochs * static_cast<double>(*samples) /
                       static_cast<double>(topology.train.batch_size);
  return static_cast<int64_t>(std::ceil(steps * (1 - 1e-14)));
}

double sample_flops(const ModelSpec& model) {
  double flops = 0;
  for (const LayerSpec& layer : model.layers) {
    flops += layer.load.forward_flops + layer.load.backward_input_flops +
             layer.load.backward_weight_flops;
  }
  return flops;
}

double input_tokens_per_second(const Topology& topology, double step_seconds) {
  return static_cast<double>(topology.train.batch_size * topology.data.seq_len) *
         (topology.train.objective == Topology::Objective::Dpo ? 2 : 1) / step_seconds;
}

std::optional<double> flops_utilization(const Topology& topology, const ModelSpec& model,
                                        const Hardware& hardware, int devices,
                                        double step_seconds) {
  const double peak = model.precision == Topology::Precision::Fp32
                          ? hardware.peak_flops_per_second
                          : hardware.peak_bf16_flops_per_second;
  if (peak == 0) return std::nullopt;
  return sample_flops(model) * static_cast<double>(topology.train.batch_size) /
         (step_seconds * devices * peak);
}

DiskUse disk_use(const Topology& topology, const ModelSpec& model, std::optional<int64_t> steps) {
  const bool omits_base = model.lora && !topology.model.random_init;
  double exported = 0;
  double saved = 0;
  for (const BucketSpec& bucket : model.buckets) {
    const int copies = bucket.trainable ? 1 + optimizer_copies(topology.optimizer, bucket) : 1;
    for (const ParameterSpec& parameter : bucket.parameters) {
      const auto elements = static_cast<double>(parameter.elements());
      if (!model.lora || parameter.in_adapter_file()) exported += elements;
      if (!omits_base || parameter.in_adapter_file()) saved += copies * elements;
    }
  }
  const Topology::Dtype dtype = topology.output.dtype;
  const bool halves = dtype == Topology::Dtype::Source ? model.source_dtype.ends_with("16")
                                                       : dtype != Topology::Dtype::Float32;
  DiskUse disk{.export_bytes =
                   topology.output.export_model ? exported * (halves ? 2 : element_bytes) : 0};
  if (const int64_t every = topology.checkpoint.every; every > 0) {
    disk.checkpoint_bytes = saved * element_bytes;
    disk.checkpoints = topology.checkpoint.keep + (topology.checkpoint.keep_best ? 2 : 1);
    if (steps) disk.checkpoints = std::min(disk.checkpoints, (*steps + every - 1) / every);
  }
  return disk;
}

void require_evaluation(const Topology& topology, bool has_eval_data) {
  if (has_eval_data || (!topology.checkpoint.keep_best && topology.train.patience == 0)) return;
  topology.refuse(
      topology.checkpoint.keep_best ? "checkpoint.keep_best" : "train.patience",
      "goes by the evaluation's loss; set data.eval or data.eval_fraction, or with your own "
      "layers Data::eval");
}

}  // namespace actorpp
