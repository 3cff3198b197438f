#include <fmt/format.h>

#include <algorithm>

#include "base/text.hpp"
#include "commands/study.hpp"
#include "cost/memory.hpp"
#include "plan/explain/describe.hpp"
#include "plan/explain/fit.hpp"
#include "plan/explain/outlook.hpp"
#include "plan/resolve/devices.hpp"
#include "plan/resolve/resolve.hpp"

namespace actorpp::commands {
namespace {

Json check_json(const Study& study, const Layout& layout, const MemoryModel& memory) {
  const std::vector<WorkerMemory> workers = memory.workers(layout);
  const auto layers = stage_layers(study.model, layout);
  Json object = layout_json(study.topology, layout);
  object["family"] = study.model.family;
  object["parameters"] = study.model.parameters();
  object["active_parameters"] = study.model.active_parameters();
  object["peak_memory_bytes"] = bytes_json(memory.ranks(layout));
  for (int worker = 0; worker < layout.workers(); ++worker) {
    const int stage = layout.stage_of(worker);
    object["workers"].push_back(
        {{"rank", layout.rank_of(worker)},
         {"stage", stage},
         {"replica", layout.index(worker, replica_axes)},
         {"expert", layout.index(worker, Axis::Expert)},
         {"sequence", layout.index(worker, Axis::Context)},
         {"tensor", layout.index(worker, Axis::Tensor)},
         {"device", layout.devices[worker]},
         {"layers", describe_layers(layout, stage)},
         {"parameters", held_elements(memory.parts().of(worker), layers[stage]).weights},
         {"memory_bytes", bytes_json(workers[worker].total())},
         {"overhead_bytes",
          bytes_json(memory.overhead_bytes(layout, layout.stages(), workers[worker].total()))},
         {"host_memory_bytes", bytes_json(workers[worker].host)},
         {"snapshot_bytes", bytes_json(workers[worker].snapshots)}});
  }
  return object;
}

std::string breakdown(const std::vector<WorkerMemory>& stages) {
  const auto fullest = std::ranges::max_element(stages, {}, &WorkerMemory::total);
  return fmt::format(
      "Memory:   stage {} holds most: weights {}, gradients {}, optimizer {}, activations {}{}{}\n",
      fullest - stages.begin(), bytes_text(fullest->weights), bytes_text(fullest->gradients),
      bytes_text(fullest->optimizer), bytes_text(fullest->activations),
      fullest->offloaded > 0 ? ", offloaded " + bytes_text(fullest->offloaded) : "",
      fullest->checkpoint > 0 ? ", checkpoint's copy " + bytes_text(fullest->checkpoint) : "");
}

}  // namespace

void check(const CheckOptions& options, const Output& output) {
  Study study(options.topology, output);
  plan_default_layout(study, options.topology.ranks);
  const Topology& topology = study.topology;
  const Layout layout = resolve_layout(topology, study.model, options.topology.ranks);
  const bool may_find_gpus =
      topology.pipeline.device == "auto" && topology.pipeline.devices.empty();
  if (!on_accelerators(layout.devices) && !may_find_gpus) check_cpu_transport(topology);
  resolve_offload(study, layout);
  const int64_t samples = options.config_only ? 0 : check_inputs(study).value_or(0);

  const MemoryModel memory(topology, study.model, on_accelerators(layout.devices));
  const Fit fit = judge_fit(topology, memory, layout, study.device_bytes);
  if (output.json) {
    Json object = check_json(study, layout, memory);
    object.update(fit_json(topology, fit));
    if (samples > 0) {
      object.update({{"samples", samples}, {"steps", steps_of_run(topology, samples)}});
    }
    print_json(output, object);
    return;
  }
  output.stream << describe_layout(topology, study.model, layout)
                << breakdown(memory.stages(layout)) << fit.text;
  if (samples > 0) {
    const int64_t steps = steps_of_run(topology, samples);
    output.stream << fmt::format("Data:     {}; the run takes {} of {}\n",
                                 counted(samples, "sample"), counted(steps, "step"),
                                 topology.train.batch_size);
  }
}

}  // namespace actorpp::commands
