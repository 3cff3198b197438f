#include "modules/initial_weights.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <utility>

#include "actorpp/error.hpp"

namespace actorpp::modules {

InitialWeights::InitialWeights(std::shared_ptr<const Model> model, Inventory inventory,
                               uint64_t seed)
    : model_(std::move(model)), inventory_(std::move(inventory)), seed_(seed) {
  for (const auto& [name, tensor] : model_->weights) {
    const Inventory::Entry& entry = inventory_.at(name, "Model::weights");
    if (!tensor.defined() || tensor.sizes() != entry.shape) {
      throw InputError(fmt::format("Model::weights: {} has shape {}, and its layer needs {}", name,
                                   tensor.sizes().vec(), entry.shape));
    }
    if (!tensor.is_floating_point()) {
      require_storable(name, tensor, entry.role == Inventory::Role::Buffer);
    }
  }
}

bool InitialWeights::has(const ParameterSpec& /*parameter*/, std::string_view slot) const {
  return slot == weight_slot;
}

void InitialWeights::read(const ParameterSpec& parameter, std::string_view /*slot*/, int64_t first,
                          const at::Tensor& into) const {
  into.copy_(whole(parameter).detach().flatten().narrow(0, first, into.numel()));
}

void InitialWeights::release() const {
  const std::scoped_lock lock(mutex_);
  held_.erase(std::this_thread::get_id());
}

at::Tensor InitialWeights::whole(const ParameterSpec& parameter) const {
  if (model_->weights.contains(parameter.name)) return model_->weights.at(parameter.name);
  for (const std::string& alias : parameter.aliases) {
    if (model_->weights.contains(alias)) return model_->weights.at(alias);
  }

  const Inventory::Entry& entry = inventory_.at(parameter.name, "the model");
  std::unique_lock lock(mutex_);
  Held& held = held_[std::this_thread::get_id()];
  lock.unlock();
  if (!held.made || held.layer != entry.layer) {
    held.layer = entry.layer;
    held.made.emplace(model_->layers[entry.layer - 1], seed_);  // after the input layer
  }
  for (const ModuleTensor& made : held.made->tensors()) {
    if (made.names != entry.names || made.tensor.sizes() != entry.shape) continue;
    // Not exactly: a factorization may round differently on another number of threads.
    constexpr double rounding = 1e-4;
    if (opening_of(made.tensor).allclose(entry.opening, rounding, rounding, /*equal_nan=*/true)) {
      return made.tensor;
    }
  }
  throw InputError(fmt::format(
      "{}: differs each time that its layer is made, so replicas would too; draw it from "
      "LibTorch's default generator, or give it in Model::weights",
      parameter.name));
}

}  // namespace actorpp::modules
