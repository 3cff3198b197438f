#pragma once

#include <cstdint>

#include "spec/model_spec.hpp"

namespace actorpp {

/// Fills `layers`, but for their loads, and `buckets`, from `architecture` and `lora`.
void lay_out_parameters(ModelSpec& spec);

/// Fills each layer's `load` and `twin`. With an encoder, both sides are `seq_len` long.
void estimate_loads(ModelSpec& spec, int64_t seq_len);

}  // namespace actorpp
