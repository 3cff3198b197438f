#pragma once

#include <span>

#include "protocol/messages.hpp"

namespace actorpp::protocol {

/// Puts the tokens that the workers have predicted together, in an entry for each of the samples.
Predictions join_predictions(const Evaluate& evaluate, int64_t step, std::span<const Done> answers);

}  // namespace actorpp::protocol
