#pragma once

#include <filesystem>
#include <functional>
#include <nlohmann/json.hpp>
#include <optional>
#include <ostream>
#include <vector>

#include "actorpp/commands.hpp"
#include "mesh/layout.hpp"
#include "plan/explain/fit.hpp"
#include "plan/search/planner.hpp"
#include "spec/model_spec.hpp"

// What init, check, simulate and plan share. They need a model's config, and never its weights.
// Bad input throws InputError.
namespace actorpp::commands {

using Json = nlohmann::ordered_json;

/// `output.on_warning`, made safe to call if it is empty.
inline Notify warnings_of(const Output& output) {
  return output.on_warning ? output.on_warning : [](const std::string&) {};
}

/// The options' file or text, with `overrides` in place of their own.
Topology read_topology(const TopologyOptions& options, const std::vector<std::string>& overrides);

/// Reads a topology with `read`, which gets --set and --hardware as overrides, and gives it the
/// kind of device that --hardware implies.
Topology studied_topology(const TopologyOptions& options,
                          const std::function<Topology(const std::vector<std::string>&)>& read);

struct Study {
  Study(const TopologyOptions& options, const Output& output);
  Study(Topology given, const TopologyOptions& options, const Output& output);

  Notify notify;
  Topology topology;
  std::optional<double> device_bytes;  // --memory
  std::filesystem::path model_folder;
  ModelSpec model;
};

/// Gives a topology that states no layout the one that `run` would choose on this machine.
void plan_default_layout(Study& study, int ranks);

/// Writes in what offload = "auto" would start with, and refuses the memory_limit that `run` would.
void resolve_offload(Study& study, const Layout& layout);

/// The samples of `data.train`, which is checked and cached as by `run`; 0 for random tokens.
int64_t count_samples(const Study& study);

/// Refuses the weights, the tokenizer, the data and the epochs that `run` would. Returns the
/// samples of `data.train`, if it was read.
std::optional<int64_t> check_inputs(const Study& study);

/// The devices that `ranks` stand for. Refuses a `--set` that no layout of them can satisfy.
Cluster cluster_for(const Study& study, int ranks);

/// Says that nothing fits, and what would. `smallest` is smallest_plan's answer.
std::string no_fit_text(const Study& study, const Cluster& cluster,
                        const std::optional<Plan>& smallest);

/// `fits`, `needed_bytes`, `memory_bytes` and `hardware`.
Json fit_json(const Topology& topology, const Fit& fit);

/// The mode, the axes, the schedule and the split.
Json layout_json(const Topology& topology, const Layout& layout);

/// Whole numbers.
Json bytes_json(double bytes);
Json bytes_json(const std::vector<double>& bytes);

void print_json(const Output& output, const Json& object);

}  // namespace actorpp::commands
