#pragma once

#include <array>
#include <cstdint>

namespace actorpp::data {

uint64_t keyed_bits(uint64_t seed, const std::array<uint64_t, 3>& counter);

/// Which of `count` samples stands at a place of the global order. Each epoch has its own shuffle.
int64_t sample_at(int64_t place, int64_t count, bool shuffle, uint64_t seed);

}  // namespace actorpp::data
