#include "commands/study.hpp"

#include <fmt/format.h>

#include <utility>

#include "actorpp/error.hpp"
#include "data/hub.hpp"
#include "dsl/parallel.hpp"
#include "dsl/toml_text.hpp"
#include "plan/explain/describe.hpp"
#include "plan/resolve/axes.hpp"
#include "plan/resolve/devices.hpp"
#include "plan/resolve/offload.hpp"
#include "plan/search/default_layout.hpp"
#include "plan/search/pins.hpp"

namespace actorpp::commands {
namespace {

std::optional<double> given_memory(const TopologyOptions& options) {
  if (!options.memory) return std::nullopt;
  if (const auto bytes = parse_bytes(*options.memory)) return *bytes;
  throw InputError(
      fmt::format("--memory: expected a size with its unit, such as 80GB or 512MiB; got {:?}",
                  *options.memory));
}

/// Hardware on the command line overrules the file's kind of device.
void imply_device(Topology& topology) {
  const std::optional<Hardware> hardware = named_hardware(topology);
  if (!hardware || hardware->accelerator == asks_for_accelerators(topology)) return;
  const char* kind = hardware->accelerator ? "cuda" : "cpu";
  Topology::Pipeline& pipeline = topology.pipeline;
  for (const auto& [key, given] : {std::pair("pipeline.device", pipeline.device != "auto"),
                                   std::pair("pipeline.device_map", !pipeline.devices.empty())}) {
    if (!given || !is_pinned(topology, key)) continue;
    topology.refuse(key, fmt::format(R"(the hardware {} means "{}"; leave out one of them)",
                                     hardware->name, kind));
  }
  pipeline.device = kind;
  pipeline.devices.clear();
}

}  // namespace

Topology read_topology(const TopologyOptions& options, const std::vector<std::string>& overrides) {
  return options.text ? Topology::parse(*options.text, options.file, overrides)
                      : Topology::load(options.file, overrides);
}

Topology studied_topology(const TopologyOptions& options,
                          const std::function<Topology(const std::vector<std::string>&)>& read) {
  std::vector<std::string> overrides = options.overrides;
  if (options.hardware)
    overrides.push_back("pipeline.hardware=" + dsl::toml_text(*options.hardware));
  Topology topology = read(overrides);
  if (!is_pinned(topology, "pipeline.hardware")) return topology;
  if (options.hardware) topology.origins["pipeline.hardware"] = "--hardware";
  imply_device(topology);
  return topology;
}

Study::Study(const TopologyOptions& options, const Output& output)
    : Study(studied_topology(
                options, [&](const auto& overrides) { return read_topology(options, overrides); }),
            options, output) {}

Study::Study(Topology given, const TopologyOptions& options, const Output& output)
    : notify(warnings_of(output)),
      topology(std::move(given)),
      device_bytes(given_memory(options)),
      model_folder(fetch_model(topology, Fetch::Config, notify)),
      model(describe_model(topology, model_folder)) {
  check_axes(topology, model);
}

void plan_default_layout(Study& study, int ranks) {
  if (states_layout(study.topology) || !shares_this_machine(study.topology, study.device_bytes)) {
    return;
  }
  const NodeShare share{static_cast<double>(node_cores()) / ranks, host_memory_bytes() / ranks};
  study.topology = with_default_layout(study.topology, study.model, ranks, share);
}

void resolve_offload(Study& study, const Layout& layout) {
  Topology::Parallel& parallel = study.topology.parallel;
  if (!parallel.auto_offload && !parallel.memory_limit) return;
  const OffloadFitter fitter(study.topology, WorkerParts(study.model, parallel), layout,
                             assumed_devices(study.topology, layout));
  const double limit = usable_bytes(study.topology, study.device_bytes).value_or(HUGE_VAL);
  parallel.offload = fitter.fit(limit);
  if (parallel.memory_limit == limit) fitter.require_fit(limit);
}

Json fit_json(const Topology& topology, const Fit& fit) {
  return {{"fits", fit.fits ? Json(*fit.fits) : Json()},
          {"needed_bytes", bytes_json(fit.needed_bytes)},
          {"memory_bytes", fit.memory_bytes ? bytes_json(*fit.memory_bytes) : Json()},
          {"hardware", assumed_hardware(topology).name}};
}

Json layout_json(const Topology& topology, const Layout& layout) {
  const Topology::Offload& offload = topology.parallel.offload;
  const std::vector<std::string> modes = dsl::mode_names(layout.sequence_mode);
  return {{"mode", mode_of(layout)},
          {"ranks", layout.ranks},
          {"stages", layout.stages()},
          {"replicas", layout.replicas},
          {"expert", layout.expert},
          {"tensor", layout.tensor},
          {"sequence", layout.context},
          {"sequence_mode", modes.size() == 1 ? Json(modes.front()) : Json(modes)},
          {"zero", layout.zero},
          {"zero_group", layout.replicas / layout.zero_groups()},
          {"zero_parameters", layout.zero_parameters},
          {"prefetch", layout.prefetch},
          {"offload", {{"optimizer", offload.optimizer}, {"parameters", offload.parameters}}},
          {"chunks", layout.schedule.chunks},
          {"schedule", layout.schedule.name},
          {"barrier", layout.barrier},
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

void print_json(const Output& output, const Json& object) {
  // A file's name need not be UTF-8.
  output.stream << object.dump(-1, ' ', false, Json::error_handler_t::replace) << '\n';
}

}  // namespace actorpp::commands
