#include "cli/study.hpp"

#include <iostream>

#include "cli/console.hpp"
#include "data/hub.hpp"
#include "dsl/parallel.hpp"
#include "plan/axes.hpp"
#include "plan/describe.hpp"

namespace actorpp::cli {

Study::Study(const TopologyOptions& options)
    : topology(Topology::load(options.file, options.overrides)),
      model(describe_model(topology, fetch_model(topology, Fetch::Config, say))) {
  check_axes(topology, model);
}

Json layout_json(const Topology& topology, const Layout& layout) {
  const Topology::Offload& offload = topology.parallel.offload;
  return {{"mode", mode_of(layout)},
          {"ranks", layout.ranks},
          {"stages", layout.stages()},
          {"replicas", layout.replicas},
          {"tensor", layout.tensor},
          {"sequence", layout.sequence},
          {"sequence_mode", dsl::mode_name(layout.sequence_mode)},
          {"zero", layout.zero},
          {"offload", {{"optimizer", offload.optimizer}, {"parameters", offload.parameters}}},
          {"chunks", layout.schedule.chunks},
          {"schedule", layout.schedule.name},
          {"stage_of_piece", layout.schedule.stage_of_piece},
          {"layers", layout.blocks},
          {"recompute", layout.recompute}};
}

Json bytes_json(double bytes) {
  return bytes < 0x1p63 ? Json(static_cast<int64_t>(bytes)) : Json(bytes);
}

Json bytes_json(const std::vector<double>& bytes) {
  Json list = Json::array();
  for (const double each : bytes) list.push_back(bytes_json(each));
  return list;
}

void print_json(const Json& object) {
  // A file's name need not be UTF-8.
  std::cout << object.dump(-1, ' ', false, Json::error_handler_t::replace) << '\n';
}

}  // namespace actorpp::cli
