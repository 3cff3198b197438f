#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string_view>

#include "base/value_names.hpp"
#include "nn/layer.hpp"
#include "nn/parallel/tensor_rows.hpp"
#include "nn/pass.hpp"

namespace actorpp::nn {

// What the built-in layers hand each other, beside the values of base/value_names.hpp.
inline constexpr std::string_view hidden = "hidden";                  // [tokens, width]
inline constexpr std::string_view encoder_output = "encoder_output";  // [encoder tokens, width]
inline constexpr std::string_view position_bias = "position_bias";    // [heads, distances]
// For the balancing loss, [samples, experts of all layers so far] in fp32: over each sample's
// tokens, the routers' choices, and the sums of their probabilities.
inline constexpr std::string_view router_choices = "router_choices";
inline constexpr std::string_view router_probabilities = "router_probabilities";

/// A layer that is written as its forward alone.
class ModelLayer : public LayerInstance {
 public:
  explicit ModelLayer(const LayerWeights& weights);

  ForwardResult forward(const Values& inputs, const Context& context) const final;

 protected:
  /// Of the whole samples in the stack that this layer is in; for a bridge, the decoder's.
  std::span<const int64_t> lengths(Pass& pass) const { return pass.integers(lengths_name_); }
  bool forces_gradient(const Pass& pass) const {
    return forces_gradient_ && pass.mode() == Mode::Train;
  }
  bool follows_encoder() const { return lengths_name_ == value_names::decoder_lengths; }

 private:
  /// `rows` are this worker's part of those samples.
  virtual void compute(Pass& pass, Rows rows) const = 0;

  int layer_;
  bool in_encoder_;
  bool forces_gradient_;  // as in ModelSpec
  std::string_view lengths_name_;
};

/// The forward of a sublayer's branch.
class Branch {
 public:
  virtual ~Branch() = default;
  /// `residual`, if there is one, is added within the last product or its reduction.
  virtual Variable forward(Pass& pass, const TensorRows& rows, const Variable& x,
                           const Variable& residual) const = 0;
};

// One for each alternative in spec/'s variants, so a component without a forward does not compile.
std::unique_ptr<LayerInstance> instantiate(const LayerWeights& weights, const EmbeddingSpec& spec);
std::unique_ptr<LayerInstance> instantiate(const LayerWeights& weights, const BlockSpec& spec);
std::unique_ptr<LayerInstance> instantiate(const LayerWeights& weights, const HeadSpec& spec);
std::unique_ptr<Branch> instantiate(const LayerWeights& weights, const AttentionSpec& spec);
std::unique_ptr<Branch> instantiate(const LayerWeights& weights, const MlpSpec& spec);
std::unique_ptr<Branch> instantiate(const LayerWeights& weights, const LatentAttentionSpec& spec);
std::unique_ptr<Branch> instantiate(const LayerWeights& weights, const GatedDeltaSpec& spec);
std::unique_ptr<Branch> instantiate(const LayerWeights& weights, const MoeSpec& spec);

}  // namespace actorpp::nn
