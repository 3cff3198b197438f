#pragma once

#include "nn/components/scored_rows.hpp"
#include "nn/pass.hpp"

namespace actorpp::nn {

/// Runs the context's Objective on a microbatch's whole sequences, of which this worker has the
/// `scored` rows and their `token_losses`. It puts the loss and the metrics into the pass. In
/// training it returns the factor of each of those tokens' cross-entropy in the loss's gradient.
at::Tensor sequence_loss(Pass& pass, std::span<const int64_t> lengths, const ScoredRows& scored,
                         const at::Tensor& token_losses);

}  // namespace actorpp::nn
