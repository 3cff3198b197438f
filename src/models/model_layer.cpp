#include "models/model_layer.hpp"

#include <ATen/core/LegacyTypeDispatch.h>

#include "data/value_names.hpp"

namespace actorpp {
namespace models {

ModelLayer::ModelLayer(const LayerWeights& weights)
    : layer_(weights.layer()),
      in_encoder_(weights.place().in_encoder),
      lengths_name_(weights.model().encoder && !in_encoder_ ? value_names::decoder_lengths
                                                            : value_names::lengths) {}

ForwardResult ModelLayer::forward(const Values& inputs, const Context& context) const {
  const bool encoded_already =
      in_encoder_ && context.mode == Mode::Decode && inputs.find(lengths_name_) == nullptr;
  if (inputs.empty() || encoded_already) return {inputs};

  const at::AutoDispatchBelowADInplaceOrView without_autograd;
  Pass pass(inputs, context, layer_);
  compute(pass, pass.rows(lengths_name_));
  if (pass.cache() != nullptr) pass.cache()->position += lengths(pass).front();
  return pass.finish();
}

}  // namespace models

std::unique_ptr<LayerInstance> make_layer(const ModelSpec& model, int layer,
                                          const std::vector<BucketView>& buckets) {
  const models::LayerWeights weights(model, layer, buckets);
  const LayerKind kind = model.layers[layer].kind;
  if (kind == LayerKind::Block) return models::make_block(weights);
  return kind == LayerKind::Head ? models::make_head(weights) : models::make_embedding(weights);
}

}  // namespace actorpp
