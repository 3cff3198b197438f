#pragma once

#include <string>

#include "actorpp/topology.hpp"

namespace actorpp::report {

/// The most that one worker's device does in a second. 0 is unknown.
struct Ceilings {
  double flops = 0;  // in the type of the run's activations
  double fp8_flops = 0;
  double bytes = 0;  // read and written
};

/// Times matrix products and a copy on an idle device, for about a second. A GPU without room for
/// up to 600 MB leaves the figures unknown.
Ceilings measure_ceilings(const std::string& device, const Topology::Train& train);

}  // namespace actorpp::report
