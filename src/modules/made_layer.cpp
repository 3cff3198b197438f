#include "modules/made_layer.hpp"

#include <c10/core/InferenceMode.h>
#include <torch/nn/module.h>
#include <torch/nn/modules/normalization.h>

#include <algorithm>

#include "actorpp/error.hpp"
#include "device/failure.hpp"
#include "modules/seeded_draws.hpp"
#include "ops/ops.hpp"

namespace actorpp::modules {

MadeLayer::MadeLayer(const Layer& layer, uint64_t seed) {
  try {
    const c10::InferenceMode with_autograd(false);
    const SeededDraws draws(ops::random_key(seed, layer.name()));
    instance_ = layer.make();
  } catch (const std::exception& error) {
    throw InputError("making layer \"" + layer.name() + "\": " + text_of(error));
  }
  if (!instance_.module) return;

  const auto add = [&](const auto& named_tensors, bool buffer) {
    for (const auto& item : named_tensors) {
      if (item.value().numel() == 0) continue;
      auto known = std::ranges::find_if(
          tensors_, [&](const ModuleTensor& other) { return other.tensor.is_same(item.value()); });
      if (known == tensors_.end()) {
        known =
            tensors_.insert(known, {{}, item.value(), buffer, buffer || item.value().dim() <= 1});
      }
      known->names.push_back(layer.name() + "." + item.key());
    }
  };
  add(instance_.module->named_parameters(), false);
  add(instance_.module->named_buffers(), true);
  for (const auto& module : instance_.module->modules()) {
    modes_.emplace_back(module.get(), module->is_training());
    const auto* norm = module->as<torch::nn::LayerNormImpl>();
    if (norm == nullptr) continue;
    for (ModuleTensor& held : tensors_) {
      held.stays_fp32 |= held.tensor.is_same(norm->weight) || held.tensor.is_same(norm->bias);
    }
  }
}

void MadeLayer::set_training(bool training) {
  if (std::exchange(training_, training) == training) return;
  // Parents come first, and `train` reaches their children.
  for (const auto& [module, trains] : modes_) module->train(training && trains);
}

}  // namespace actorpp::modules
