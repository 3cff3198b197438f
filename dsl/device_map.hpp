#pragma once

#include <string>
#include <vector>

#include "actorpp/topology.hpp"

namespace actorpp::dsl {

class Given;

inline constexpr int max_blocks = 1'000'000;

/// Reads either form of pipeline.device_map, once the other keys of [pipeline] are in `topology`.
void read_device_map(const Given& given, Topology& topology);

std::string device_map_text(const Topology& topology);

/// "0:0-3,1:3-12", with its quotes, for devices that hold `counts` blocks in turn.
std::string ranges_text(const std::vector<int>& ordinals, const std::vector<int>& counts);

/// One stack's counts, once for the encoder and once for the decoder.
std::vector<int> for_both_stacks(const std::vector<int>& counts);

}  // namespace actorpp::dsl
