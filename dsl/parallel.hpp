#pragma once

#include <string>
#include <vector>

#include "actorpp/topology.hpp"

namespace actorpp::dsl {

/// The mode's sequence parallelism in the tensor-parallel group: SplitGather, Ring or None.
Topology::SequenceMode tensor_mode(Topology::SequenceMode mode);

/// The mode's context parallelism: AllToAll, RingAttention or None.
Topology::SequenceMode context_mode(Topology::SequenceMode mode);

Topology::SequenceMode both_modes(Topology::SequenceMode tensor, Topology::SequenceMode context);

/// One or two, as a topology writes them: "ring_attn".
std::vector<std::string> mode_names(Topology::SequenceMode mode);

/// "split_gather + ring_attn".
std::string mode_name(Topology::SequenceMode mode);

/// Refuses the combinations in [parallel] that mean nothing, whatever the model.
void check_parallel(const Topology& topology);

}  // namespace actorpp::dsl
