#pragma once

#include <xxhash.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <span>
#include <utility>

namespace actorpp::data {

inline uint64_t keyed_bits(uint64_t seed, const std::array<uint64_t, 3>& counter) {
  return XXH3_64bits_withSeed(counter.data(), sizeof counter, seed);
}

/// Where `index` goes under an epoch's permutation of [0, count). A Feistel network permutes a
/// range of an even number of bits; repeating it until the result is in range permutes [0, count).
inline int64_t shuffled(uint64_t index, uint64_t count, uint64_t seed, uint64_t epoch) {
  constexpr uint64_t rounds = 8;
  constexpr int min_half_bits = 3;  // narrower networks favour some orders
  const int half_bits = std::max<int>(min_half_bits, (std::bit_width(count - 1) + 1) / 2);
  const uint64_t mask = (uint64_t{1} << half_bits) - 1;
  do {
    for (uint64_t round = 0; round < rounds; ++round) {
      const uint64_t low = index & mask;
      const uint64_t high = index >> half_bits;
      index = (low << half_bits) | ((high ^ keyed_bits(seed, {epoch, round, low})) & mask);
    }
  } while (index >= count);
  return static_cast<int64_t>(index);
}

/// Which of `count` samples stands at a place of the global order. Each epoch has its own shuffle.
inline int64_t sample_at(int64_t place, int64_t count, bool shuffle, uint64_t seed) {
  return shuffle ? shuffled(place % count, count, seed, place / count) : place % count;
}

/// Which source a place of the global order draws from, and how many places have drawn from it
/// before. Each source takes its share of the places that those before it leave, evenly spaced, so
/// every stretch of the order has the mixture. `shares` are those shares, and the last is 1.
inline std::pair<size_t, int64_t> source_at(int64_t place, std::span<const double> shares) {
  size_t source = 0;
  for (; source + 1 < shares.size(); ++source) {
    const auto taken = [&](int64_t places) {
      return std::llround(static_cast<double>(places) * shares[source]);
    };
    if (taken(place + 1) > taken(place)) return {source, taken(place)};
    place -= taken(place);
  }
  return {source, place};
}

}  // namespace actorpp::data
