#pragma once

#include <cstdint>

#include "spec/model_spec.hpp"

namespace actorpp {

/// Fills `layers`, but for their loads, and `buckets`, from `architecture` and `lora`.
void lay_out_parameters(ModelSpec& spec);

/// Fills each layer's `load` and `twin`. With an encoder, both sides are `seq_len` long.
void estimate_loads(ModelSpec& spec, int64_t seq_len);

/// Makes each `load` that of one worker, when `parallel` divides a sample's rows among several.
void divide_loads(ModelSpec& part, const Topology::Parallel& parallel);

}  // namespace actorpp
