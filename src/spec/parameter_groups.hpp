#pragma once

#include <string>
#include <vector>

#include "spec/model_spec.hpp"

namespace actorpp {

/// The first group whose glob matches one of a parameter's `names`, or else a default one.
Topology::ParameterGroup group_of(const Topology::Optimizer& optimizer,
                                  const std::vector<std::string>& names);

/// `block_matrix`: whether the parameter is of the kind that Muon takes.
UpdateSettings update_settings(const Topology::Optimizer& optimizer,
                               const Topology::ParameterGroup& group, bool block_matrix);

/// Throws InputError for a glob that matches nothing, or if the groups leave nothing to train.
void check_groups(const Topology& topology, const ModelSpec& model);

inline constexpr int newton_schulz_steps = 5;  // torch.optim.Muon's

}  // namespace actorpp
