#include <fmt/format.h>

#include <algorithm>
#include <iostream>
#include <map>
#include <numeric>

#include "cli/commands.hpp"
#include "cli/console.hpp"
#include "cli/study.hpp"
#include "data/batches.hpp"
#include "plan/describe.hpp"
#include "plan/devices.hpp"
#include "plan/memory.hpp"
#include "plan/resolve.hpp"
#include "plan/text.hpp"

namespace actorpp::cli {
namespace {

/// The workers of one rank need no NCCL.
double overhead_bytes(const Layout& layout, const MemoryModel& memory, double tensor_bytes) {
  return layout.ranks > 1 ? memory.overhead_bytes(layout, layout.stages(), tensor_bytes)
                          : memory.overhead_bytes(Layout(), 1, tensor_bytes);
}

Json check_json(const Study& study, const Layout& layout, const MemoryModel& memory) {
  const std::vector<WorkerMemory> workers = memory.workers(layout);
  const auto layers = stage_layers(study.model, layout);
  Json object = layout_json(study.topology, layout);
  object["family"] = study.model.family;
  object["parameters"] = study.model.parameters();
  object["peak_memory_bytes"] = bytes_json(memory.ranks(layout));
  for (int worker = 0; worker < layout.workers(); ++worker) {
    const int stage = layout.stage_of(worker);
    object["workers"].push_back(
        {{"rank", layout.rank_of(worker)},
         {"stage", stage},
         {"replica", layout.replica_of(worker)},
         {"sequence", layout.seat_of(worker).sequence},
         {"tensor", layout.seat_of(worker).tensor},
         {"device", layout.devices[worker]},
         {"layers", describe_layers(layout, stage)},
         {"parameters", held_elements(memory.parts().of(worker), layers[stage]).weights},
         {"memory_bytes", bytes_json(workers[worker].total())},
         {"overhead_bytes", bytes_json(overhead_bytes(layout, memory, workers[worker].total()))},
         {"host_memory_bytes", bytes_json(workers[worker].host)}});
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

std::string device_verdict(const Layout& layout, const MemoryModel& memory) {
  const std::vector<WorkerMemory> workers = memory.workers(layout);
  std::map<std::string, double> by_device;
  for (int worker = 0; worker < layout.workers(); ++worker) {
    by_device[layout.devices[worker]] += workers[worker].total();
  }
  const auto& [device, held] =
      *std::ranges::max_element(by_device, {}, [](const auto& entry) { return entry.second; });
  const double overhead = overhead_bytes(layout, memory, held);
  const double bytes = held + overhead;
  const char* verdict = bytes <= 40e9   ? "fits a 40 GB device"
                        : bytes <= 80e9 ? "fits an 80 GB device, and does not fit a 40 GB one"
                                        : "does not fit a 40 GB or an 80 GB device";
  return fmt::format(
      "Overhead: {} for CUDA's context, NCCL's buffers and fragmentation, by estimate\n"
      "Fit:      {} needs {}, which {}\n",
      bytes_text(overhead), device, bytes_text(bytes), verdict);
}

std::string offload_line(const Topology& topology, const std::vector<WorkerMemory>& stages) {
  const double most = std::ranges::max(stages, {}, &WorkerMemory::host).host;
  if (most == 0 || describe_offload(topology.parallel.offload).empty()) return "";
  return fmt::format("Host:     a worker keeps up to {} in its host's memory{}\n", bytes_text(most),
                     topology.checkpoint.every > 0 ? ", with the checkpoint's copy" : "");
}

std::string host_verdict(const std::vector<double>& ranks) {
  const double total = std::accumulate(ranks.begin(), ranks.end(), 0.0);
  const double host = static_cast<double>(host_memory_bytes());
  const std::string fullest =
      fmt::format(" ({} on the fullest rank)", bytes_text(std::ranges::max(ranks)));
  return fmt::format("Fit:      the run needs {}{}, which {} this machine's {}\n",
                     bytes_text(total), ranks.size() > 1 ? fullest : "",
                     total <= host ? "fits" : "does not fit", bytes_text(host));
}

}  // namespace

int check_command(const TopologyOptions& options) {
  const Study study(options);
  const Topology& topology = study.topology;
  const Layout layout = resolve_layout(topology, study.model, options.ranks);
  if (!topology.data.train.empty()) require_data_files(topology, DataUse::Train);
  if (!topology.data.eval.empty()) require_data_files(topology, DataUse::Eval);
  if (topology.data.train.empty() && !topology.data.random) {
    say("data.train is not set, so this topology serves every command but `run`");
  }

  const bool accelerators = on_accelerators(layout.devices);
  const MemoryModel memory(topology, study.model, accelerators);
  if (options.json) {
    print_json(check_json(study, layout, memory));
    return 0;
  }
  const std::vector<WorkerMemory> stages = memory.stages(layout);
  std::cout << describe_layout(topology, study.model, layout) << breakdown(stages)
            << offload_line(topology, stages)
            << (accelerators ? device_verdict(layout, memory) : host_verdict(memory.ranks(layout)));
  return 0;
}

}  // namespace actorpp::cli
