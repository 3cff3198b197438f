#include "plan/resolve/offload.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <ranges>

#include "base/text.hpp"
#include "dsl/size.hpp"
#include "plan/resolve/devices.hpp"

namespace actorpp {
namespace {

/// From 0 to 100 the optimizer's state, and from there to 200 the parameters too.
Topology::Offload offload_at(int percent) {
  return {std::min(percent, 100) / 100.0, std::max(percent - 100, 0) / 100.0};
}

/// Rounded up, so that the limit which a message names is met.
std::string limit_text(double bytes) {
  return exact_bytes_text(std::llround(std::min(std::ceil(bytes / 1e6), 1e12)) * 1'000'000);
}

}  // namespace

std::vector<std::string> assumed_devices(const Topology& topology, const Layout& layout) {
  const bool mapped = !topology.pipeline.devices.empty() || !topology.pipeline.ordinals.empty();
  if (on_accelerators(layout.devices) && (mapped || layout.workers_per_rank() == 1)) {
    return layout.devices.to_vector();
  }
  std::vector<std::string> ranks(layout.workers());
  for (int worker = 0; std::string& name : ranks) {
    name = fmt::format("rank {}", layout.rank_of(worker++));
  }
  return ranks;
}

OffloadFitter::OffloadFitter(Topology topology, WorkerParts parts, Layout layout,
                             std::vector<std::string> devices, bool trains)
    : topology_(std::move(topology)),
      parts_(std::move(parts)),
      layout_(std::move(layout)),
      devices_(std::move(devices)),
      gpus_(on_accelerators(layout_.devices)),
      trains_(trains) {}

MemoryModel OffloadFitter::memory_with(const Topology::Offload& offload) const {
  Topology topology = topology_;
  topology.parallel.offload = offload;
  return {topology, parts_, gpus_};
}

std::map<OffloadFitter::RankAndDevice, double> OffloadFitter::tensor_bytes(
    const MemoryModel& memory) const {
  std::map<RankAndDevice, double> bytes;
  for (int worker = 0; const WorkerMemory& held : memory.workers(layout_)) {
    bytes[{layout_.rank_of(worker), devices_[worker]}] +=
        held.total() - (trains_ ? 0 : held.gradients + held.optimizer);
    ++worker;
  }
  return bytes;
}

double OffloadFitter::needed_bytes(const Topology::Offload& offload) const {
  const MemoryModel memory = memory_with(offload);
  std::map<std::string, double> by_device;
  for (auto [place, bytes] : tensor_bytes(memory)) {
    if (!errors_.empty()) bytes += errors_.at(place);
    by_device[place.second] +=
        bytes + (gpus_ ? memory.overhead_bytes(layout_, layout_.stages(), bytes) : process_bytes);
  }
  return std::ranges::max(by_device | std::views::values);
}

// The first offloaded parameters take more than they free, as layers are then uploaded whole and
// the head keeps its logits. So the two ranges are searched apart.
Topology::Offload OffloadFitter::least_fitting(double limit_bytes) const {
  const auto exceeds = [&](int percent) { return needed_bytes(offload_at(percent)) > limit_bytes; };
  if (!gpus_ || !exceeds(0)) return {};
  for (const int last : {100, 200}) {
    if (exceeds(last)) continue;
    const auto percents = std::views::iota(last - 99, last + 1);
    return offload_at(*std::ranges::partition_point(percents, exceeds));
  }
  return std::ranges::min({offload_at(0), offload_at(100), offload_at(200)}, {},
                          [&](const Topology::Offload& each) { return needed_bytes(each); });
}

Topology::Offload OffloadFitter::fit(double limit_bytes) const {
  const Topology::Parallel& parallel = topology_.parallel;
  return parallel.auto_offload ? least_fitting(limit_bytes) : parallel.offload;
}

void OffloadFitter::require_fit(double limit_bytes) const {
  const double needed = needed_bytes(fit(limit_bytes));
  if (needed <= limit_bytes) return;
  const Topology::Parallel& parallel = topology_.parallel;
  const std::string least = limit_text(needed);
  const char* other_layout = "`actorpp plan` looks for a layout that needs less";
  if (parallel.memory_limit != limit_bytes) {
    topology_.refuse(
        "parallel.offload",
        fmt::format("no offload fits a device's {}, as this layout needs at least {}; {}",
                    bytes_text(limit_bytes), least, other_layout));
  }
  const bool offload_would_do = needed_bytes(least_fitting(limit_bytes)) <= limit_bytes;
  topology_.refuse(
      "parallel.memory_limit",
      fmt::format(R"({} cannot be met{}; the smallest limit that this layout can meet is "{}". {})",
                  exact_bytes_text(*parallel.memory_limit),
                  !parallel.auto_offload ? ""
                  : gpus_                ? " by any offload"
                                         : ", and on the CPU offload frees nothing",
                  least, offload_would_do ? R"(offload = "auto" would meet yours)" : other_layout));
}

void OffloadFitter::correct(const Topology::Offload& offload,
                            const std::vector<WorkerProfile>& workers, bool may_lower) {
  const std::map<RankAndDevice, double> estimates = tensor_bytes(memory_with(offload));
  for (int worker = 0; worker < layout_.workers(); ++worker) {
    const RankAndDevice place(layout_.rank_of(worker), devices_[worker]);
    const double error = static_cast<double>(workers[worker].peak_memory_bytes) -
                         estimates.at(place) - (gpus_ ? 0 : process_bytes);
    errors_[place] = may_lower ? error : std::max(error, 0.0);
  }
}

}  // namespace actorpp
