#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "actorpp/model.hpp"
#include "modules/made_layer.hpp"
#include "modules/trace.hpp"
#include "nn/layer.hpp"

namespace actorpp::modules {

/// The layer's forward on the module's own tensors, with `trained` left empty.
Traced traced_layer(const Layer& layer, const MadeLayer& made, Topology::Precision precision);

/// A module on the views of layer `index` of `spec`. `overwritten` is as in Traced.
std::unique_ptr<LayerInstance> make_module_layer(const Layer& layer, MadeLayer made,
                                                 std::optional<Names> overwritten,
                                                 const ModelSpec& spec, int index,
                                                 const std::vector<BucketView>& buckets);

/// Layer `index` of `spec`: the input, one of the user's, or the loss.
std::unique_ptr<LayerInstance> make_bound_layer(
    const Model& model, uint64_t seed, const std::vector<std::optional<Names>>& overwritten,
    const ModelSpec& spec, int index, const std::vector<BucketView>& buckets);

std::unique_ptr<LayerInstance> make_loss_layer(const Model& model, Topology::Precision precision);

}  // namespace actorpp::modules
