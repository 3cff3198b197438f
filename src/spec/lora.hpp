#pragma once

#include <cmath>
#include <optional>
#include <string>
#include <vector>

#include "actorpp/topology.hpp"
#include "spec/model_spec.hpp"

namespace actorpp {

/// The topology's adapters, with targets that PEFT reads the same way from a list: the family's if
/// none are given, and "all-linear" spelled out. Throws InputError for one that matches nothing.
std::optional<Topology::Lora> resolve_lora(const Topology& topology, const ModelSpec& model,
                                           const std::vector<std::string>& default_targets);

inline constexpr const char* magnitude_suffix = ".lora_magnitude_vector";  // DoRA's, after a module

/// The factor on an adapter's output.
inline double adapter_scale(const Topology::Lora& lora) {
  return lora.alpha / (lora.rslora ? std::sqrt(lora.rank) : lora.rank);
}

/// Whether a parameter or a module lies within one of `modules_to_save`.
bool saves_whole(const Topology::Lora& lora, const std::string& name);

/// Whether a target is the module's name, or its end from a dot on, and it is not trained whole.
bool adapts(const Topology::Lora& lora, const std::string& module);

/// The module under which PEFT keeps the adapter of `matrix`, which is one of `layer`'s two stacks
/// of experts; empty if it has none. Both are without the layer's prefix.
std::string expert_adapter(const Topology::Lora& lora, const LayerSpec& layer,
                           const std::string& matrix);
/// Whether a resolved target is such a stack, which PEFT calls a parameter and not a module.
inline bool targets_experts(const std::string& target) {
  return target.find(".experts.") != std::string::npos;
}

}  // namespace actorpp
