#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "comm/transport.hpp"

namespace actorpp {

/// A parcel as a head, which states every shape and holds the small tensors, and as the memory of
/// the large ones, which travels without a copy.
struct Packed {
  Parcel parcel;  // owns the bodies
  std::string head;
  std::vector<std::span<char>> bodies;  // each small enough for an int to count
};

Packed pack(const Parcel& parcel);
/// The parcel is whole once the bodies have been filled.
Packed unpack(std::string_view head);

}  // namespace actorpp
