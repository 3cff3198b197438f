#include <xxhash.h>

#include "ops/ops.hpp"

namespace actorpp::ops {

uint64_t random_key(std::initializer_list<uint64_t> parts) {
  return XXH3_64bits(parts.begin(), parts.size() * sizeof(uint64_t));
}

uint64_t random_key(uint64_t seed, std::string_view name) {
  return random_key({seed, XXH3_64bits(name.data(), name.size())});
}

// A key's halves are where its rows and columns start counting; see random_bits.hpp.
uint64_t key_from(uint64_t key, int64_t row, int64_t column) {
  return ((key >> 32) + row) << 32 | static_cast<uint32_t>(key + column);
}

}  // namespace actorpp::ops
