#pragma once

#include <algorithm>
#include <cstdint>

// A GPU's head computes its logits in chunks of rows. The layer and the memory model both read
// this.
namespace actorpp {

inline constexpr int64_t loss_chunk_logits = int64_t{1} << 28;

/// About equal chunks of at most `most_logits`, and of whole tiles of a product where they can be.
inline int64_t loss_chunk_rows(int64_t tokens, int64_t columns,
                               int64_t most_logits = loss_chunk_logits) {
  const auto divide = [](int64_t all, int64_t part) { return (all + part - 1) / part; };
  const int64_t room = std::max<int64_t>(1, most_logits / columns);
  if (tokens <= room) return tokens;
  const int64_t tile = room >= 256 ? 256 : 1;
  return divide(divide(tokens, divide(tokens, room / tile * tile)), tile) * tile;
}

}  // namespace actorpp
