#include "plan/explain/fit.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <numeric>

#include "base/text.hpp"
#include "plan/resolve/devices.hpp"
#include "plan/resolve/offload.hpp"

namespace actorpp {
namespace {

/// Whether costs and memory are those of `pipeline.hardware`, which `device = "cpu"` overrules.
bool uses_named_hardware(const Topology& topology) {
  const std::optional<Hardware> named = named_hardware(topology);
  return named && named->accelerator == asks_for_accelerators(topology);
}

const char* fits_text(bool fits) { return fits ? "fits" : "does not fit"; }

Fit fit_on_this_machine(const std::vector<double>& ranks,
                        const std::vector<WorkerMemory>& workers) {
  double snapshots = 0;
  for (const WorkerMemory& worker : workers) snapshots += worker.snapshots / 2;  // no other host's
  const double total = std::accumulate(ranks.begin(), ranks.end(), snapshots);
  const auto memory = static_cast<double>(host_memory_bytes());
  const std::string fullest =
      fmt::format(" ({} on the fullest rank)", bytes_text(std::ranges::max(ranks)));
  return {
      total, memory, total <= memory,
      fmt::format("Fit:      the run needs {}{}{}, which {} this machine's {}\n", bytes_text(total),
                  ranks.size() > 1 ? fullest : "",
                  snapshots > 0 ? fmt::format(", with {} of snapshots", bytes_text(snapshots)) : "",
                  fits_text(total <= memory), bytes_text(memory))};
}

/// Ends a sentence about `fit.needed_bytes`.
std::string verdict_on(const Fit& fit, const Topology& topology, bool memory_given) {
  if (!fit.memory_bytes) {
    return fmt::format(R"(; for a verdict, add memory = "80GB" to {}, or use --memory)",
                       topology.pipeline.hardware);
  }
  const char* fits = fits_text(fit.needed_bytes <= *fit.memory_bytes);
  if (memory_given) return fmt::format(", which {} in {}", fits, bytes_text(*fit.memory_bytes));
  if (uses_named_hardware(topology)) {
    return fmt::format(", which {} the {} of {}", fits, bytes_text(*fit.memory_bytes),
                       topology.pipeline.hardware);
  }
  return fit.needed_bytes <= 40e9   ? ", which fits a 40 GB device"
         : fit.needed_bytes <= 80e9 ? ", which fits an 80 GB device, and does not fit a 40 GB one"
                                    : ", which does not fit a 40 GB or an 80 GB device";
}

/// What is offloaded, and the snapshots, have to fit a device's part of its node's host memory.
void judge_host_memory(const Topology& topology, const Hardware& hardware,
                       const std::vector<WorkerMemory>& workers, Fit& fit) {
  const auto on_host = [](const WorkerMemory& worker) { return worker.host + worker.snapshots; };
  const WorkerMemory fullest = std::ranges::max(workers, {}, on_host);
  const double most = on_host(fullest);
  const Topology::Offload& offload = topology.parallel.offload;
  if (most == 0 || offload.optimizer + offload.parameters + fullest.snapshots == 0) return;
  fit.text += fmt::format(
      "Host:     a worker keeps up to {} in its host's memory{}{}", bytes_text(most),
      topology.checkpoint.every > 0 && fullest.host > 0 ? ", with the checkpoint's copy" : "",
      fullest.snapshots > 0 ? fmt::format(", {} of it snapshots", bytes_text(fullest.snapshots))
                            : "");
  if (hardware.host_memory_bytes && uses_named_hardware(topology)) {
    const double share =
        static_cast<double>(*hardware.host_memory_bytes) / hardware.devices_per_node;
    fit.text +=
        fmt::format(", which {} a GPU's share of {}", fits_text(most <= share), bytes_text(share));
    if (most > share) fit.fits = false;
  }
  fit.text += '\n';
}

}  // namespace

bool shares_this_machine(const Topology& topology, std::optional<double> device_bytes) {
  return !device_bytes && !uses_named_hardware(topology) && !asks_for_accelerators(topology);
}

std::optional<double> usable_bytes(const Topology& topology, std::optional<double> device_bytes) {
  const std::optional<double> limit = topology.parallel.memory_limit;
  // A limit says more of the device than hardware that is only assumed does.
  if (!device_bytes && (!limit || uses_named_hardware(topology))) {
    device_bytes = assumed_hardware(topology).memory_bytes;
  }
  return limit ? std::min(*limit, device_bytes.value_or(*limit)) : device_bytes;
}

Fit judge_fit(const Topology& topology, const MemoryModel& memory, const Layout& layout,
              std::optional<double> device_bytes) {
  const std::vector<WorkerMemory> workers = memory.workers(layout);
  if (shares_this_machine(topology, device_bytes))
    return fit_on_this_machine(memory.ranks(layout), workers);
  const Hardware hardware = assumed_hardware(topology);
  const bool gpus = on_accelerators(layout.devices);
  const auto overhead = [&](double bytes) {
    return gpus ? memory.overhead_bytes(layout, layout.stages(), bytes) : process_bytes;
  };
  const bool mapped = !topology.pipeline.devices.empty() || !topology.pipeline.ordinals.empty();
  const bool crowded = gpus && !mapped && layout.workers_per_rank() > 1;
  std::map<std::string, double> by_device;
  for (int worker = 0; const std::string& name : assumed_devices(topology, layout)) {
    by_device[name] += workers[worker++].total();
  }
  const auto [device, held] =
      *std::ranges::max_element(by_device, {}, [](const auto& entry) { return entry.second; });

  Fit fit{.needed_bytes = held + overhead(held),
          .memory_bytes = usable_bytes(topology, device_bytes)};
  const bool memory_given = device_bytes || fit.memory_bytes == topology.parallel.memory_limit;
  if (fit.memory_bytes) fit.fits = fit.needed_bytes <= *fit.memory_bytes;
  judge_host_memory(topology, hardware, workers, fit);
  if (gpus) {
    fit.text += fmt::format(
        "Overhead: {} for CUDA's context, NCCL's buffers and fragmentation, by estimate\n",
        bytes_text(overhead(held)));
  }
  fit.text += fmt::format(
      "Fit:      {}{} needs {}{}\n",
      crowded ? fmt::format("with its {} workers on one GPU, ", layout.workers_per_rank()) : "",
      device, bytes_text(fit.needed_bytes), verdict_on(fit, topology, memory_given));
  if (crowded && fit.fits != true) {
    const double alone = std::ranges::max(workers, {}, &WorkerMemory::total).total();
    fit.text += fmt::format(
        "          The layout is for {0} GPUs, of which the fullest needs {1}: give -n {0}, or {2} "
        "GPUs to each rank\n",
        layout.workers(), bytes_text(alone + overhead(alone)), layout.workers_per_rank());
  }
  return fit;
}

}  // namespace actorpp
