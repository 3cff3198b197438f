#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string>
#include <vector>

#include "nn/layer.hpp"
#include "ops/nf4.hpp"
#include "spec/architecture.hpp"

namespace actorpp::nn {

/// Views into a bucket, in the parameter's shape. A frozen one has no gradient.
struct Weight {
  at::Tensor value;
  at::Tensor gradient;
  // As in BucketView.
  const int64_t* revision = nullptr;
  bool resharded = false;
  RowBlocks value_blocks;
  RowBlocks gradient_blocks;

  /// If set, `value` gives only the shape, the type and the device.
  std::optional<ops::Nf4Values> quantized;

  /// The values; of quantized ones a new copy, which should serve one product.
  at::Tensor dense() const;
};

/// The elements of a quantized bucket, whose buffer is `words`, from `first` on.
ops::Nf4Values nf4_values(const BucketSpec& bucket, const at::Tensor& words, int64_t first);

/// The same in another shape.
inline Weight viewed(Weight weight, at::IntArrayRef sizes) {
  weight.value = weight.value.view(sizes);
  if (weight.gradient.defined()) weight.gradient = weight.gradient.view(sizes);
  return weight;
}

/// What one layer's components are built from. Names are without the layer's prefix.
class LayerWeights {
 public:
  LayerWeights(const ModelSpec& spec, int layer, const std::vector<BucketView>& buckets);

  const ModelSpec& spec() const { return spec_; }
  int layer() const { return layer_; }

  /// Whether the weights and their gradients are on the device in every action.
  bool are_resident() const;

  /// By name or alias; undefined if the layer has no such parameter or buffer.
  Weight find(const std::string& name) const;
  /// Neighbouring parameters as one, joined along their first dimension.
  Weight joined(const std::vector<std::string>& names) const;
  Weight at(const std::string& name) const { return joined({name}); }
  const ParameterSpec& parameter(const std::string& name) const { return *require(name).parameter; }
  bool in_one_bucket(const std::string& one, const std::string& other) const {
    return require(one).bucket == require(other).bucket;
  }

 private:
  struct Located {
    const ParameterSpec* parameter = nullptr;
    const BucketView* bucket = nullptr;
    const BucketSpec* bucket_spec = nullptr;
  };
  Located locate(const std::string& name) const;
  Located require(const std::string& name) const;

  const ModelSpec& spec_;
  int layer_;
  const std::vector<BucketView>& buckets_;
};

}  // namespace actorpp::nn
