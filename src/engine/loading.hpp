#pragma once

#include "engine/assignment.hpp"

namespace actorpp {

/// Fills a slice's values from the first source that has them. Failing that, a weight gets its
/// initial values and any other slot zeros.
void load_slice(const Assignment& assignment, const TensorSlice& slice);

}  // namespace actorpp
