#pragma once

#include <memory>

#include "nn/layer.hpp"

// Between the engine's packed tokens and modules that take padded rows. No mask is needed, as a
// causal model's output for a token does not depend on the padding that follows.
namespace actorpp::modules {

/// Gives `embedding` the value "input_ids".
std::unique_ptr<LayerInstance> with_padded_tokens(std::unique_ptr<LayerInstance> embedding);

/// Scores the value "logits" that `head` leaves.
std::unique_ptr<LayerInstance> with_cross_entropy(std::unique_ptr<LayerInstance> head);

}  // namespace actorpp::modules
