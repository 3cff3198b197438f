#pragma once

#include <vector>

#include "spec/model_spec.hpp"

namespace actorpp {

/// The model as each of `tensor` workers holds it. The parts have the same layers and the same
/// buckets, though not the whole's, and differ in their cuts, sizes and sharers.
std::vector<ModelSpec> tensor_parts(const ModelSpec& whole, int tensor);

}  // namespace actorpp
