#pragma once

#include <optional>
#include <string>
#include <vector>

#include "spec/model_spec.hpp"

namespace actorpp {

/// Why `tensor` workers cannot split the model, and what to change. It builds no part.
std::optional<std::string> tensor_obstacle(const ModelSpec& whole, int tensor);

/// The model as one of `tensor` workers holds it, with the experts of one of `expert` workers,
/// which divides their number. The parts have the same layers and the same buckets, though not the
/// whole's, and differ in their shards, sizes and sharers. Throws InputError if there is an
/// obstacle.
ModelSpec tensor_part(const ModelSpec& whole, int index, int tensor, int expert_index = 0,
                      int expert = 1);

}  // namespace actorpp
