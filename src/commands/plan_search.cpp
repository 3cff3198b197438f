#include <fmt/format.h>
#include <fmt/ranges.h>

#include "actorpp/error.hpp"
#include "base/text.hpp"
#include "commands/study.hpp"
#include "plan/explain/describe.hpp"
#include "plan/resolve/devices.hpp"
#include "plan/search/pins.hpp"
#include "spec/precision.hpp"

namespace actorpp::commands {

Cluster cluster_for(const Study& study, int ranks) {
  const Topology& topology = study.topology;
  if (ranks > max_workers) {
    throw InputError(fmt::format("-n is {}, and the limit is {}", ranks, max_workers));
  }
  Cluster cluster{.ranks = ranks, .hardware = assumed_hardware(topology)};
  if (shares_this_machine(topology, study.device_bytes)) {
    cluster.rank_bytes = *usable_bytes(topology, static_cast<double>(host_memory_bytes()) / ranks);
    cluster.concurrent_workers = node_cores();
  } else if (const std::optional<double> bytes = usable_bytes(topology, study.device_bytes)) {
    cluster.rank_bytes = *bytes;
  } else {
    throw InputError(cluster.hardware.name +
                     R"( gives no memory; add memory = "80GB", or use --memory)");
  }

  check_pins(topology);
  if (has_layouts(topology, study.model, cluster)) return cluster;
  throw InputError(fmt::format(
      "--set: no layout of {} has {}. Stages x replicas x sequence x tensor must equal -n, and {} "
      "make at most {} pieces; change -n, or fix fewer keys",
      counted(ranks, "rank"), fmt::join(pinned_settings(topology), ", "),
      counted(study.model.blocks(), "block"), study.model.blocks() + 2));
}

std::string no_fit_text(const Study& study, const Cluster& cluster,
                        const std::optional<Plan>& smallest) {
  const std::string pins = fmt::format("{}", fmt::join(pinned_settings(study.topology), ", "));
  const std::string problem =
      fmt::format("no layout {}fits {} of {} in {}", pins.empty() ? "" : "with " + pins + " ",
                  counted(cluster.ranks, "device"), bytes_text(cluster.rank_bytes),
                  precision_name(study.model.precision));
  if (smallest) {
    return fmt::format("{}. {} would, with {} on the fullest: {}", problem,
                       counted(smallest->layout.ranks, "device"),
                       bytes_text(smallest->peak_bytes + smallest->overhead_bytes),
                       describe_mode(smallest->topology, smallest->layout));
  }
  if (!pins.empty())
    return problem + ". No number of such devices would; fix fewer keys with --set";
  return fmt::format(
      "{}. No number of such devices would: divided along every axis, the fullest still needs {}. "
      "Use larger devices, a shorter data.seq_len, or [model.lora]",
      problem, bytes_text(least_rank_bytes(study.topology, study.model, cluster)));
}

}  // namespace actorpp::commands
