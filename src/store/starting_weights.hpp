#pragma once

#include <memory>
#include <vector>

#include "store/tensor_source.hpp"

namespace actorpp {

using TensorSources = std::vector<std::shared_ptr<const TensorSource>>;

/// Each tensor from the first of `sources` that has it.
std::shared_ptr<const TensorSource> first_of(TensorSources sources);

std::shared_ptr<const TensorSource> without_optimizer_state(
    std::shared_ptr<const TensorSource> saved);

/// Every tensor of `model`, which must outlive it. A weight that none of `stored` has is
/// initialized, and any other slot is zeros.
std::shared_ptr<const TensorSource> starting_weights(const ModelSpec& model, TensorSources stored,
                                                     uint64_t seed);

}  // namespace actorpp
