#pragma once

#include <vector>

#include "actorpp/events.hpp"
#include "actorpp/topology.hpp"
#include "ops/cpu/gemm.hpp"

// Which matrix products a run on the CPU uses. They are timed once on a machine, and the cache
// keeps the outcome, so that every later run gives the same bits.
namespace actorpp {

/// One for each kind of product that the precision needs, in the order of GemmKind. Throws
/// InputError.
std::vector<ops::cpu::GemmProvider> choose_gemms(Topology::Precision precision,
                                                 const Notify& notify);

/// Makes this process use what `choose_gemms` gave, on this rank or another.
void use_gemms(const std::vector<ops::cpu::GemmProvider>& gemms);

}  // namespace actorpp
