#include "cost/links.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include "dsl/parallel.hpp"

namespace actorpp {
namespace {

/// Messages to several members travel together, but each takes this fraction of a latency to start.
constexpr double further_message_fraction = 0.1;

/// A ring goes at the pace of its slowest hop.
enum class Pattern { AllToAll, Neighbours };

/// For groups of `size` workers that are `stride` apart.
GroupLink group_link(const Hardware& hardware, int workers, int stride, int size, Pattern pattern) {
  const int node = hardware.devices_per_node;
  const int on_node = workers <= node ? size : std::max(1, std::gcd(node, stride * size) / stride);
  const bool within_node = on_node == size;
  const bool to_all = pattern == Pattern::AllToAll;
  const double remote_fraction = within_node ? 0 : to_all ? (size - on_node) / (size - 1.0) : 1;
  const double latency =
      within_node ? hardware.local_link_latency_seconds : hardware.link_latency_seconds;
  return {.latency_seconds =
              latency * (1 + (to_all ? further_message_fraction * std::max(0, size - 2) : 0)),
          .seconds_per_byte = std::lerp(1 / hardware.local_link_bytes_per_second,
                                        1 / hardware.link_bytes_per_second, remote_fraction),
          .within_node = within_node};
}

}  // namespace

Links links_of(const Hardware& hardware, const Layout& frame, int stages) {
  const int workers = stages * frame.pipeline_groups();
  const auto pattern = [&](Topology::SequenceMode ring) {
    const Topology::SequenceMode mode = frame.sequence_mode;
    return dsl::tensor_mode(mode) == ring || dsl::context_mode(mode) == ring ? Pattern::Neighbours
                                                                             : Pattern::AllToAll;
  };
  return {
      .stages = group_link(hardware, workers, frame.pipeline_groups(), stages, Pattern::Neighbours),
      .data_parallel =
          group_link(hardware, workers, frame.tensor, frame.shards(), Pattern::AllToAll),
      .context = group_link(hardware, workers, frame.tensor, frame.context,
                            pattern(Topology::SequenceMode::RingAttention)),
      .tensor =
          group_link(hardware, workers, 1, frame.tensor, pattern(Topology::SequenceMode::Ring)),
      .replicate = group_link(hardware, workers, frame.tensor * frame.shards(), frame.zero_groups(),
                              Pattern::AllToAll),
      .expert = group_link(hardware, workers, frame.tensor * frame.context, frame.expert,
                           Pattern::AllToAll),
      .expert_data_parallel = group_link(hardware, workers, frame.tensor * frame.expert,
                                         frame.expert_shards(), Pattern::AllToAll)};
}

}  // namespace actorpp
