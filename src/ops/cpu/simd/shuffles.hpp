#pragma once

#include <utility>

#include "ops/cpu/simd/vector.hpp"

namespace actorpp::ops::cpu::ACTORPP_INSTRUCTION_SET {

using AllLanes = std::make_integer_sequence<int, lanes>;

/// Combines all lanes pairwise.
template <int Distance = lanes / 2, class Combine, int... Lane>
inline float reduce(Floats x, Combine combine, std::integer_sequence<int, Lane...> all) {
  if constexpr (Distance == 0) {
    return x[0];
  } else {
    return reduce<Distance / 2>(combine(x, __builtin_shufflevector(x, x, (Lane ^ Distance)...)),
                                combine, all);
  }
}
inline float sum_of(Floats x) {
  return reduce(x, [](Floats a, Floats b) { return a + b; }, AllLanes{});
}
inline float largest_of(Floats x) {
  return reduce(x, [](Floats a, Floats b) { return larger(a, b); }, AllLanes{});
}

/// Swaps the off-diagonal blocks of each size in turn, which transposes the square.
template <int Block = lanes / 2, int... Lane>
[[gnu::always_inline]] inline void transpose(Floats (&square)[lanes],
                                             std::integer_sequence<int, Lane...> all) {
#pragma GCC unroll 16
  for (int row = 0; row < lanes; ++row) {
    if ((row & Block) != 0) continue;
    const Floats upper = square[row];
    const Floats lower = square[row | Block];
    square[row] =
        __builtin_shufflevector(upper, lower, (Lane & Block ? lanes + Lane - Block : Lane)...);
    square[row | Block] =
        __builtin_shufflevector(upper, lower, (Lane & Block ? lanes + Lane : Lane + Block)...);
  }
  if constexpr (Block > 1) transpose<Block / 2>(square, all);
}

}  // namespace actorpp::ops::cpu::ACTORPP_INSTRUCTION_SET
