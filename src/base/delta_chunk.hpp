#pragma once

#include <cstdint>

namespace actorpp {

/// On a GPU the gated delta rule updates its state once for this many tokens.
inline constexpr int64_t delta_chunk_rows = 64;

}  // namespace actorpp
