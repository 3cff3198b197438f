#include "spec/lora.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "spec/architecture.hpp"
#include "spec/components/components.hpp"
#include "spec/config.hpp"

namespace actorpp {
namespace {

const std::string all_linear = "all-linear";

bool matches(const std::string& target, const std::string& module) {
  return module.ends_with(target) &&
         (module.size() == target.size() || module[module.size() - target.size() - 1] == '.');
}

void add_once(std::vector<std::string>& names, const std::string& name) {
  if (std::ranges::find(names, name) == names.end()) names.push_back(name);
}

/// Something that takes an adapter.
struct Adaptable {
  std::string module;
  std::string in_layer;  // without the layer's prefix
  bool in_block = false;
  std::vector<std::string> other_names;  // of a stack of experts: those of each expert's linears

  std::string last_word() const { return module.substr(module.rfind('.') + 1); }
};

std::vector<Adaptable> adaptables_of(const ModelSpec& model) {
  std::vector<Adaptable> found;
  for (const LayerSpec& layer : model.layers) {
    const auto add = [&](const std::string& name, std::vector<std::string> other_names = {}) {
      found.push_back(
          {layer.prefix + name, name, layer.kind == LayerKind::Block, std::move(other_names)});
    };
    for (const LinearSpec* linear : layer.linears) {
      for (const Projection& part : linear->parts) add(part.module);
    }
    if (layer.moe == nullptr) continue;
    add(layer.moe->experts.gate_up(), {"gate_proj", "up_proj", "w1", "w3"});
    add(layer.moe->experts.down(), {"w2"});
  }
  return found;
}

/// Adds what `target` names, and returns whether that is anything. In a model with experts, PEFT
/// gives short names another meaning and rank, so there each is spelled out.
bool add_target(std::vector<std::string>& targets, const std::string& target,
                const std::vector<Adaptable>& adaptables, bool spells_out) {
  bool found = false;
  for (const Adaptable& each : adaptables) {
    if (!matches(target, each.module) && std::ranges::count(each.other_names, target) == 0)
      continue;
    add_once(targets, spells_out && target.size() < each.in_layer.size() ? each.in_layer : target);
    found = true;
  }
  return found;
}

bool lies_within(const std::string& name, const std::string& module) {
  return ("." + name + ".").find("." + module + ".") != std::string::npos;
}

/// A tied table is trained under all of its names, so PEFT must be given each.
void resolve_modules_to_save(const Topology& topology, const ModelSpec& model,
                             Topology::Lora& lora) {
  std::vector<std::string> names = model.architecture->tied_names();
  const std::vector<std::string> tied = names;
  for (const BucketSpec& bucket : model.buckets) {
    for (const ParameterSpec& parameter : bucket.parameters) names.push_back(parameter.name);
  }
  const auto module_of = [](const std::string& name) { return name.substr(0, name.rfind('.')); };
  for (const std::string& module : lora.modules_to_save) {
    if (std::ranges::any_of(names,
                            [&](auto& name) { return lies_within(module_of(name), module); }))
      continue;
    topology.refuse(
        "model.lora.modules_to_save",
        fmt::format(R"("{}" names no module of this model; its modules are such as {} and {})",
                    module, module_of(names.front()), module_of(names.back())));
  }
  if (std::ranges::none_of(tied, [&](auto& name) { return saves_whole(lora, name); })) return;
  for (const std::string& name : tied) {
    const std::string module = module_of(name);
    if (!saves_whole(lora, name))
      lora.modules_to_save.push_back(module.substr(module.rfind('.') + 1));
  }
}

void check_targets(const Topology& topology, const Topology::Lora& lora,
                   const std::vector<Adaptable>& adaptables) {
  const auto is_adapted = [&](const Adaptable& each) { return adapts(lora, each.module); };
  if (std::ranges::none_of(adaptables, is_adapted)) {
    topology.refuse("model.lora.modules_to_save",
                    "they hold every target, so no adapter is left; name other targets, or train "
                    "without [model.lora] and freeze the rest with [[optimizer.groups]]");
  }
  for (const Adaptable& each : adaptables) {
    if (!lora.dora || !is_adapted(each) || (each.in_block && each.other_names.empty())) continue;
    topology.refuse("model.lora.dora",
                    fmt::format("serves the blocks' linears, and not {}; leave that out of "
                                "model.lora.targets",
                                each.in_layer));
  }
}

}  // namespace

std::optional<Topology::Lora> resolve_lora(const Topology& topology, const ModelSpec& model,
                                           const std::vector<std::string>& default_targets) {
  std::optional<Topology::Lora> lora = topology.model.lora;
  if (!lora) return lora;
  if (lora->rank > max_width) {
    topology.refuse("model.lora.rank",
                    fmt::format("must be at most {}, not {}", max_width, lora->rank));
  }
  const std::vector<Adaptable> adaptables = adaptables_of(model);
  std::vector<std::string> choices;
  for (const Adaptable& each : adaptables) {
    if (each.in_block) add_once(choices, each.last_word());
  }

  std::vector<std::string> targets;
  const auto add = [&](const std::string& target) {
    return add_target(targets, target, adaptables, model.experts > 0);
  };
  // A family's defaults name linears that only some of its models have.
  if (lora->targets.empty()) std::ranges::for_each(default_targets, add);
  for (const std::string& target : lora->targets) {
    if (target == all_linear) {
      std::ranges::for_each(choices, add);
    } else if (!add(target)) {
      topology.refuse(
          "model.lora.targets",
          fmt::format("\"{}\" names no linear of this model; choose from {}, {} or {}", target,
                      fmt::join(choices, ", "), adaptables.back().module, all_linear));
    }
  }
  if (lora->dropout > 0 && std::ranges::any_of(targets, targets_experts)) {
    topology.refuse("model.lora.dropout",
                    fmt::format("{} is not possible on experts, in PEFT or here; use 0, or leave "
                                "the experts out of model.lora.targets",
                                lora->dropout));
  }
  lora->targets = std::move(targets);
  resolve_modules_to_save(topology, model, *lora);
  check_targets(topology, *lora, adaptables);
  return lora;
}

// PEFT wraps the experts' module once for each adapted stack, the down projection's outermost.
std::string expert_adapter(const Topology::Lora& lora, const LayerSpec& layer,
                           const std::string& matrix) {
  if (!adapts(lora, layer.prefix + matrix)) return "";
  const ExpertsSpec& experts = layer.moe->experts;
  const bool is_inner = matrix == experts.gate_up() && adapts(lora, layer.prefix + experts.down());
  return is_inner ? experts.module + ".base_layer" : experts.module;
}

bool saves_whole(const Topology::Lora& lora, const std::string& name) {
  return std::ranges::any_of(lora.modules_to_save,
                             [&](auto& module) { return lies_within(name, module); });
}

bool adapts(const Topology::Lora& lora, const std::string& module) {
  return std::ranges::any_of(lora.targets, [&](auto& target) { return matches(target, module); }) &&
         !saves_whole(lora, module);
}

}  // namespace actorpp
