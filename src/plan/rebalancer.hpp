#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "actorpp/events.hpp"
#include "actorpp/topology.hpp"
#include "protocol/layout.hpp"
#include "spec/model_spec.hpp"

namespace actorpp {

/// Sees every step. Answers with the layout to move to, in which only `blocks` and `recompute`
/// differ, when the gain over the steps left repays the move.
using RebalancePolicy = std::function<std::optional<Layout>(const Layout& current, const StepEvent&,
                                                            int64_t steps_left)>;

/// `rank_memory_bytes` is the most that a rank may come to hold.
RebalancePolicy measured_rebalancer(const Topology& topology, const ModelSpec& model,
                                    int64_t rank_memory_bytes);

}  // namespace actorpp
