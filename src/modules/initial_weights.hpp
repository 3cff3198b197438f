#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <thread>

#include "actorpp/model.hpp"
#include "modules/inventory.hpp"
#include "modules/made_layer.hpp"
#include "store/tensor_source.hpp"

namespace actorpp::modules {

/// Model::weights, or else what a layer is made with. Each reading thread holds one layer at most.
class InitialWeights final : public TensorSource {
 public:
  /// Throws InputError if Model::weights does not fit.
  InitialWeights(std::shared_ptr<const Model> model, Inventory inventory, uint64_t seed);

  bool has(const ParameterSpec& parameter, std::string_view slot) const override;
  void read(const ParameterSpec& parameter, std::string_view slot, int64_t first,
            const at::Tensor& into) const override;

  /// Drops the layer that this thread last read.
  void release() const;

 private:
  struct Held {
    int layer = 0;
    std::optional<MadeLayer> made;
  };
  at::Tensor whole(const ParameterSpec& parameter) const;

  std::shared_ptr<const Model> model_;
  Inventory inventory_;
  uint64_t seed_;
  mutable std::mutex mutex_;
  mutable std::map<std::thread::id, Held> held_;
};

}  // namespace actorpp::modules
