#include "nn/model_layer.hpp"
#include "nn/functions.hpp"
#include "spec/transformers_model.hpp"

#include <ATen/core/LegacyTypeDispatch.h>

namespace actorpp {
namespace nn {

ModelLayer::ModelLayer(const LayerWeights& weights)
    : layer_(weights.layer()),
      in_encoder_(layer_ < weights.spec().encoder_layers),
      forces_gradient_(weights.spec().layer_forces_gradient(layer_)),
      lengths_name_(weights.spec().encoder_decoder && !in_encoder_ ? value_names::decoder_lengths
                                                                   : value_names::lengths) {}

ForwardResult ModelLayer::forward(const Values& inputs, const Context& context) const {
  const bool encoded_already =
      in_encoder_ && context.mode == Mode::Decode && inputs.find(lengths_name_) == nullptr;
  if (inputs.empty() || encoded_already) return {inputs};

  const at::AutoDispatchBelowADInplaceOrView without_autograd;
  Pass pass(inputs, context, layer_);
  if (forces_gradient(pass) && pass.has(hidden))
    pass.put(hidden, require_gradient(pass, pass.get(hidden)));
  compute(pass, pass.rows(lengths_name_));
  if (pass.cache() != nullptr) pass.cache()->position += lengths(pass).front();
  return pass.finish();
}

}  // namespace nn

std::unique_ptr<LayerInstance> make_layer(const ModelSpec& model, int layer,
                                          const std::vector<BucketView>& buckets) {
  if (model.transformers) return model.transformers->make_layer(model, layer, buckets);
  const nn::LayerWeights weights(model, layer, buckets);
  return std::visit([&](const auto& root) { return nn::instantiate(weights, root); },
                    model.architecture->layers[layer]);
}

}  // namespace actorpp
