#include "spec/parameter_groups.hpp"

#include <fmt/format.h>
#include <fnmatch.h>

#include <algorithm>

#include "actorpp/front_end.hpp"

namespace actorpp {
namespace {

bool matches_any(const std::string& glob, const std::vector<std::string>& names) {
  return std::ranges::any_of(
      names, [&](const std::string& name) { return fnmatch(glob.c_str(), name.c_str(), 0) == 0; });
}

}  // namespace

Topology::ParameterGroup group_of(const Topology::Optimizer& optimizer,
                                  const std::vector<std::string>& names) {
  const auto found = std::ranges::find_if(
      optimizer.groups, [&](const auto& group) { return matches_any(group.match, names); });
  return found == optimizer.groups.end() ? Topology::ParameterGroup() : *found;
}

UpdateSettings update_settings(const Topology::Optimizer& optimizer,
                               const Topology::ParameterGroup& group, bool block_matrix) {
  return {group.lr_scale, group.weight_decay,
          optimizer.algorithm == Topology::Algorithm::Muon && group.muon && block_matrix};
}

void check_groups(const Topology& topology, const ModelSpec& model) {
  if (topology.optimizer.groups.empty()) return;
  std::vector<std::string> names;
  for (const BucketSpec& bucket : model.buckets) {
    for (const ParameterSpec& parameter : bucket.parameters) {
      names.push_back(parameter.name);
      for (const std::string& alias : parameter.aliases) {
        if (!parameter.name.ends_with("." + alias) || !model.architecture) names.push_back(alias);
      }
    }
  }
  for (const Topology::ParameterGroup& group : topology.optimizer.groups) {
    if (matches_any(group.match, names)) continue;
    const std::string wider = "*" + group.match + "*";
    topology.refuse(
        "optimizer.groups",
        fmt::format(R"("{}" matches no parameter; a glob must match a whole name, {})",
                    excerpt(group.match),
                    matches_any(wider, names) ? fmt::format(R"(as "{}" does)", excerpt(wider))
                                              : "such as " + names[names.size() / 2]));
  }
  if (std::ranges::none_of(model.buckets, &BucketSpec::trainable)) {
    topology.refuse("optimizer.groups", "they freeze every parameter; leave some to train");
  }
}

}  // namespace actorpp
