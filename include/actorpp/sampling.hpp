#pragma once

#include <cstdint>

namespace actorpp {

/// How generation chooses its tokens.
struct Sampling {
  double temperature = 0;  // 0 is greedy
  double top_p = 1;        // only the likeliest tokens with this mass are drawn from
  uint64_t seed = 0;
  int64_t max_new_tokens = 64;

  bool operator==(const Sampling&) const = default;
};

}  // namespace actorpp
