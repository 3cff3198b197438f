#pragma once

#include <nlohmann/json.hpp>
#include <vector>

#include "actorpp/topology.hpp"
#include "cli/commands.hpp"
#include "protocol/layout.hpp"
#include "spec/model_spec.hpp"

// What check, simulate and plan share. They need a model's config, and never its weights.
namespace actorpp::cli {

using Json = nlohmann::ordered_json;

struct Study {
  /// Throws InputError.
  explicit Study(const TopologyOptions& options);

  Topology topology;
  ModelSpec model;
};

/// The mode, the axes, the schedule and the split.
Json layout_json(const Topology& topology, const Layout& layout);

/// Whole numbers.
Json bytes_json(double bytes);
Json bytes_json(const std::vector<double>& bytes);

void print_json(const Json& object);

}  // namespace actorpp::cli
