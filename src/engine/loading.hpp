#pragma once

#include "store/tensor_source.hpp"

namespace actorpp {

/// Fills a slice of a worker's shard from the whole tensor.
void load_slice(const TensorSource& source, const TensorSlice& slice);

}  // namespace actorpp
