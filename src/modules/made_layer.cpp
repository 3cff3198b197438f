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

MadeLayer::MadeLayer(const Layer& layer, uint64_t seed, const std::string& prefix) {
  try {
    const c10::InferenceMode with_autograd(false);
    const SeededDraws draws(ops::random_key(seed, layer.name()));
    instance_ = layer.make();
  } catch (const std::exception& error) {
    throw InputError("making layer \"" + layer.name() + "\": " + text_of(error));
  }
  const auto add = [&](const Layer::NamedTensor& given) {
    if (given.tensor.numel() == 0) return;
    auto known = std::ranges::find_if(
        tensors_, [&](const ModuleTensor& other) { return other.tensor.is_same(given.tensor); });
    if (known == tensors_.end()) {
      const bool stays_fp32 = given.stays_fp32 || given.buffer || given.tensor.dim() <= 1;
      known = tensors_.insert(known, {{}, given.tensor, given.buffer, stays_fp32});
    }
    known->names.push_back(prefix + given.name);
  };
  std::ranges::for_each(instance_.tensors, add);
  if (!instance_.module) return;

  for (const auto& item : instance_.module->named_parameters()) add({item.key(), item.value()});
  for (const auto& item : instance_.module->named_buffers()) add({item.key(), item.value(), true});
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
  if (instance_.set_training) instance_.set_training(training);
  // Parents come first, and `train` reaches their children.
  for (const auto& [module, trains] : modes_) module->train(training && trains);
}

}  // namespace actorpp::modules
