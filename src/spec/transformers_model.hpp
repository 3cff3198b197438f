#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "actorpp/events.hpp"
#include "spec/model_spec.hpp"

namespace at {
class Tensor;
}

namespace actorpp {

struct BucketView;
class LayerInstance;
class TensorSource;

/// What takes the place of an Architecture where the layers are transformers' own.
class TransformersModel {
 public:
  using Tensors = std::map<std::string, at::Tensor>;

  virtual ~TransformersModel() = default;
  virtual std::unique_ptr<LayerInstance> make_layer(
      const ModelSpec& model, int layer, const std::vector<BucketView>& buckets) const = 0;
  virtual std::shared_ptr<const TensorSource> initial_weights(uint64_t seed) const = 0;
  virtual std::shared_ptr<const TensorSource> open_weights(
      const std::vector<std::filesystem::path>& files, const Notify& notify) const = 0;
  /// As CausalLm::publish.
  virtual const std::function<Tensors(const Tensors&)>& publisher() const = 0;
};

/// Fills in the layers, the buckets and the config of `spec`. Only a Python process has one.
using TransformersDescriber =
    std::function<void(const Topology&, const std::string& config_json, ModelSpec& spec)>;
inline TransformersDescriber& transformers_describer() {
  static auto* describer = new TransformersDescriber;  // Python has ended before statics do
  return *describer;
}

}  // namespace actorpp
