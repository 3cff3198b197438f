#include "nn/weights.hpp"
#include "ops/activation_type.hpp"

#include <algorithm>
#include <stdexcept>

namespace actorpp::nn {

at::Tensor Weight::dense() const {
  if (!quantized) return value;
  at::Tensor values = value.new_empty(value.sizes());
  ops::dequantize_nf4(values, *quantized);
  return values;
}

ops::Nf4Values nf4_values(const BucketSpec& bucket, const at::Tensor& words, int64_t first) {
  const int64_t groups = bucket.elements / bucket.nf4_group;
  return {words.slice(0, groups).view(at::kByte), words.slice(0, 0, groups), bucket.nf4_group,
          first};
}

LayerWeights::LayerWeights(const ModelSpec& spec, int layer, const std::vector<BucketView>& buckets)
    : spec_(spec), layer_(layer), buckets_(buckets) {
  if (buckets.size() != spec.layers.at(layer).buckets.size()) {
    throw std::invalid_argument(spec.layers[layer].name + " needs a view of each of its buckets");
  }
}

LayerWeights::Located LayerWeights::locate(const std::string& name) const {
  const std::string full = spec_.layers[layer_].prefix + name;
  for (size_t index = 0; index < buckets_.size(); ++index) {
    const BucketSpec& bucket = spec_.buckets[spec_.layers[layer_].buckets[index]];
    for (const ParameterSpec& parameter : bucket.tensors()) {
      if (parameter.name == full || std::ranges::count(parameter.aliases, full) > 0) {
        return {&parameter, &buckets_[index], &bucket};
      }
    }
  }
  return {};
}

LayerWeights::Located LayerWeights::require(const std::string& name) const {
  if (const Located found = locate(name); found.parameter != nullptr) return found;
  throw std::logic_error(spec_.layers[layer_].name + " declares no " + name);
}

bool LayerWeights::are_resident() const {
  return std::ranges::none_of(buckets_, [](const BucketView& bucket) {
    return bucket.resharded || bucket.gradient_sharded;
  });
}

Weight LayerWeights::find(const std::string& name) const {
  return locate(name).parameter == nullptr ? Weight{} : at(name);
}

Weight LayerWeights::joined(const std::vector<std::string>& names) const {
  const Located first = require(names.front());
  int64_t elements = 0;
  for (const std::string& name : names) {
    const Located next = require(name);
    if (next.bucket != first.bucket ||
        next.parameter->offset != first.parameter->offset + elements) {
      throw std::logic_error(name + " is not in its place in " + spec_.layers[layer_].name);
    }
    elements += next.parameter->elements();
  }
  std::vector<int64_t> shape = first.parameter->shape;
  if (names.size() > 1) shape.front() = elements / elements_of({shape.begin() + 1, shape.end()});
  const auto view = [&](const at::Tensor& flat) {
    return flat.defined() ? flat.narrow(0, first.parameter->offset, elements).view(shape) : flat;
  };
  const BucketView& bucket = *first.bucket;
  if (first.parameter->quantized) {
    return {
        .value = bucket.weights.new_empty({}, ops::activation_type(spec_.precision)).expand(shape),
        .revision = bucket.revision,
        .resharded = bucket.resharded,
        .quantized = nf4_values(*first.bucket_spec, bucket.weights, first.parameter->offset)};
  }
  Weight weight{view(bucket.weights), view(bucket.gradient), bucket.revision, bucket.resharded};
  if (first.parameter->offset == 0) {
    weight.value_blocks = bucket.weight_blocks;
    weight.gradient_blocks = bucket.gradient_blocks;
  }
  return weight;
}

}  // namespace actorpp::nn
