#pragma once

#include <cstdint>

#include "actorpp/topology.hpp"

namespace actorpp {

/// In a run of `steps`.
int64_t warmup_steps(const Topology::Optimizer& optimizer, int64_t steps);

/// The rate of `step`, counted from 1, in a run of `steps`.
double learning_rate(const Topology::Optimizer& optimizer, int64_t step, int64_t steps);

}  // namespace actorpp
