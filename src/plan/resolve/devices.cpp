#include "plan/resolve/devices.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

#include "base/text.hpp"
#include "dsl/parallel.hpp"
#include "plan/resolve/axes.hpp"

namespace actorpp {
namespace {

std::vector<int64_t> divisors(int64_t number) {
  std::vector<int64_t> found;
  for (int64_t divisor = 1; divisor <= number; ++divisor) {
    if (number % divisor == 0) found.push_back(divisor);
  }
  return found;
}

int64_t workers_of(const Topology& topology, int replicas) {
  return int64_t{topology.pipeline.stages} * replicas * topology.parallel.sequence *
         topology.parallel.tensor;
}

std::string workers_text(const Topology& topology, int replicas) {
  return fmt::format(
      "{} = {}", axes_text(topology.pipeline.stages, layout_frame(topology.parallel, 1, replicas)),
      counted(workers_of(topology, replicas), "worker"));
}

/// The axis to blame for too many workers.
std::string largest_axis(const Topology& topology, int replicas) {
  return std::ranges::max({std::pair(replicas, "parallel.replicas"),
                           std::pair(topology.pipeline.stages, "pipeline.stages"),
                           std::pair(topology.parallel.sequence, "parallel.sequence"),
                           std::pair(topology.parallel.tensor, "parallel.tensor")},
                          {}, [](const auto& axis) { return axis.first; })
      .second;
}

bool lists_gpu(const Topology::Pipeline& pipeline) {
  return std::ranges::any_of(pipeline.devices, [](const auto& device) { return device != "cpu"; });
}

}  // namespace

int resolve_replicas(const Topology& topology, int ranks) {
  dsl::check_parallel(topology);  // a program may have changed it since it was read
  const int expert = topology.parallel.expert;
  const int fewest =
      std::lcm(static_cast<int>(ranks / std::gcd(ranks, workers_of(topology, 1))), expert);
  const int replicas = topology.parallel.replicas.value_or(fewest);
  const int64_t workers = workers_of(topology, replicas);
  const std::string product = workers_text(topology, replicas);
  if (workers > max_workers) {
    topology.refuse(largest_axis(topology, replicas),
                    fmt::format("{}, and the limit is {}; use fewer", product, max_workers));
  }
  if (workers % ranks != 0) {
    topology.refuse(
        "parallel.replicas",
        fmt::format("{}, which {} ranks cannot share equally. Rank counts that fit: {}. "
                    "Or keep {} ranks, with replicas = {} or \"auto\"",
                    product, ranks, fmt::join(divisors(workers), ", "), ranks, fewest));
  }
  if (replicas % expert != 0) {
    topology.refuse("parallel.expert", fmt::format("{} does not divide the {}; use {}", expert,
                                                   counted(replicas, "replica"),
                                                   fmt::join(divisors(replicas), " or ")));
  }
  if (const std::optional<int> group = topology.parallel.zero_group;
      group && replicas % *group != 0) {
    topology.refuse("parallel.zero_group", fmt::format("{} does not divide the {}; use {}", *group,
                                                       counted(replicas, "replica"),
                                                       fmt::join(divisors(replicas), " or ")));
  }
  return replicas;
}

ComputedList<std::string> resolve_devices(const Topology& topology, int replicas) {
  const Topology::Pipeline& pipeline = topology.pipeline;
  const int pipeline_groups = replicas * topology.parallel.tensor * topology.parallel.sequence;
  const int workers = pipeline.stages * pipeline_groups;
  if (!pipeline.devices.empty()) {
    if (std::ssize(pipeline.devices) != workers) {
      topology.refuse(
          "pipeline.device_map",
          fmt::format("it lists {}, but {}; list one for each worker, or change stages or replicas",
                      counted(std::ssize(pipeline.devices), "device"),
                      workers_text(topology, replicas)));
    }
    if (lists_gpu(pipeline) && std::ranges::count(pipeline.devices, "cpu") > 0) {
      topology.refuse("pipeline.device_map", "it mixes the CPU and GPUs; use one kind for all");
    }
    std::vector<std::string> devices = pipeline.devices;
    for (int worker = 0; worker < workers; ++worker) {
      if (devices[worker] == "cuda") devices[worker] = fmt::format("cuda:{}", worker);
    }
    return devices;
  }
  using Devices = ComputedList<std::string>;
  if (!asks_for_accelerators(topology)) return Devices(workers, [](int64_t) { return "cpu"; });

  std::vector<int> ordinals = pipeline.ordinals;
  for (int stage = 0; std::ssize(ordinals) < pipeline.stages; ++stage) ordinals.push_back(stage);
  const int64_t devices_per_group = int64_t{std::ranges::max(ordinals)} + 1;
  return Devices(workers, [=](int64_t worker) {
    return fmt::format("cuda:{}", ordinals[worker / pipeline_groups] +
                                      worker % pipeline_groups * devices_per_group);
  });
}

bool on_accelerators(const ComputedList<std::string>& devices) {
  return !devices.empty() && devices.front() != "cpu";
}

void check_cpu_transport(const Topology& topology) {
  if (topology.parallel.transport != Topology::Transport::Nccl) return;
  topology.refuse("parallel.transport",
                  R"(NCCL joins GPUs, and this run is on the CPU; use "auto" or "mpi")");
}

std::optional<Hardware> named_hardware(const Topology& topology) {
  if (topology.pipeline.hardware.empty()) return std::nullopt;
  return blaming(topology, "pipeline.hardware",
                 [&] { return load_hardware(topology.pipeline.hardware); });
}

bool asks_for_accelerators(const Topology& topology) {
  const Topology::Pipeline& pipeline = topology.pipeline;
  if (pipeline.device != "auto" || !pipeline.devices.empty()) {
    return pipeline.device == "cuda" || lists_gpu(pipeline);
  }
  return named_hardware(topology).value_or(Hardware()).accelerator;
}

Hardware assumed_hardware(const Topology& topology) {
  const bool accelerators = asks_for_accelerators(topology);
  const std::optional<Hardware> named = named_hardware(topology);
  if (named && named->accelerator == accelerators) return *named;
  if (!accelerators) return {};
  return load_hardware(topology.train.precision == Topology::Precision::Fp8 ? "h100" : "a100");
}

}  // namespace actorpp
