#include "plan/search/pins.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "actorpp/schedule.hpp"
#include "dsl/settings.hpp"
#include "plan/resolve/given_split.hpp"

namespace actorpp {

bool is_pinned(const Topology& topology, const std::string& key) {
  return std::ranges::any_of(topology.origins, [&](const auto& entry) {
    return (entry.first == key || entry.first.starts_with(key + ".")) && entry.second == "--set";
  });
}

void pin(Topology& topology, const std::string& key) { topology.origins[key] = "--set"; }

std::vector<std::string> pinned_settings(const Topology& topology) {
  std::vector<std::string> settings;
  for (const char* key :
       {"pipeline.stages", "pipeline.chunks", "pipeline.microbatch_size", "pipeline.schedule",
        "pipeline.virtual_stages", "pipeline.recompute", "pipeline.barrier", "parallel.replicas",
        "parallel.expert", "parallel.tensor", "parallel.sequence", "parallel.sequence_mode",
        "parallel.zero", "parallel.zero_group", "parallel.zero_parameters", "parallel.prefetch",
        "parallel.offload"}) {
    if (!is_pinned(topology, key)) continue;
    settings.push_back(fmt::format("{} = {}", key, value_text(topology, key)));
  }
  return settings;
}

void check_pins(const Topology& topology) {
  const Topology::Pipeline& pipeline = topology.pipeline;
  const auto refuse_if = [&](const std::string& key, bool given, const char* cure) {
    if (!given || !is_pinned(topology, key)) return;
    topology.refuse(key, fmt::format("the planner cannot keep this value; {}, or judge a layout of "
                                     "your own with `actorpp simulate`",
                                     cure));
  };
  refuse_if("pipeline.device_map", !pipeline.devices.empty() || !pipeline.ordinals.empty(),
            "set pipeline.stages instead");
  refuse_if("pipeline.layers", !is_split_by_cost(topology), "set pipeline.stages instead");
  refuse_if("pipeline.recompute", !std::holds_alternative<bool>(pipeline.recompute),
            "give true or false");
  refuse_if("pipeline.schedule", is_schedule_file(pipeline.schedule), "name a built-in schedule");
  if (!is_pinned(topology, "pipeline.schedule")) return;
  const bool pieces = is_pinned(topology, "pipeline.virtual_stages");
  blaming(topology, "pipeline.schedule", [&] {
    piece_placements(pipeline.schedule, 1, pieces ? pipeline.virtual_stages : std::nullopt);
  });
}

}  // namespace actorpp
