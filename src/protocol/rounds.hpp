#pragma once

#include <cstdint>
#include <vector>

#include "base/range.hpp"

// Who sends which rows to whom in an ordered collective.
namespace actorpp::protocol {

enum class CollectiveKind : uint8_t { AllReduce, ReduceScatter, AllGather };

/// In a group of up to this many, every member sends to every other in one round.
inline constexpr int most_direct_members = 16;

struct Route {
  int member = 0;  // at the other end
  Range owners;    // the members whose shards travel
};

/// Both lists ascend by member.
struct Round {
  bool gathers = false;
  Range own;  // the members whose shards this one sums, or sends when it gathers
  std::vector<Route> sends;
  std::vector<Route> receives;
};

/// One member's rounds; all members have as many. With `may_relay` a larger group is divided
/// recursively, so that a member's messages grow with the logarithm of `members`.
std::vector<Round> collective_rounds(CollectiveKind kind, int rank, int members, bool may_relay);

}  // namespace actorpp::protocol
