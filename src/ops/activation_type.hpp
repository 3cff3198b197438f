#pragma once

#include <c10/core/ScalarType.h>

#include "actorpp/topology.hpp"

namespace actorpp::ops {

/// Of activations, and of weights as layers read them.
inline c10::ScalarType activation_type(Topology::Precision precision) {
  if (precision == Topology::Precision::Fp32) return c10::kFloat;
  return precision == Topology::Precision::Fp16 ? c10::kHalf : c10::kBFloat16;
}

}  // namespace actorpp::ops
