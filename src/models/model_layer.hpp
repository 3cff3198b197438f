#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string_view>

#include "models/layer.hpp"
#include "models/pass.hpp"

namespace actorpp::models {

// What the built-in layers hand each other, beside the values of data/value_names.hpp.
inline constexpr std::string_view hidden = "hidden";                  // [tokens, width]
inline constexpr std::string_view encoder_output = "encoder_output";  // [encoder tokens, width]
inline constexpr std::string_view position_bias = "position_bias";    // [heads, distances]

/// A layer that is written as its forward alone.
class ModelLayer : public LayerInstance {
 public:
  explicit ModelLayer(const LayerWeights& weights);

  ForwardResult forward(const Values& inputs, const Context& context) const final;

 private:
  /// `lengths` are those of the stack that this layer is in; for a bridge, the decoder's.
  virtual void compute(Pass& pass, std::span<const int64_t> lengths) const = 0;

  int layer_;
  bool in_encoder_;
  std::string_view lengths_name_;
};

/// For the first layer, and for a bridge.
std::unique_ptr<LayerInstance> make_embedding(const LayerWeights& weights);
std::unique_ptr<LayerInstance> make_block(const LayerWeights& weights);
std::unique_ptr<LayerInstance> make_head(const LayerWeights& weights);

}  // namespace actorpp::models
