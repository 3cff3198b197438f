#include "protocol/rounds.hpp"

#include <algorithm>
#include <cmath>
#include <ranges>

namespace actorpp::protocol {
namespace {

/// Divides `group` into subgroups. Each member sends every other subgroup that one's rows, to the
/// member in its own place there. Subgroups differ in size by at most one.
Round scatter_round(Range group, int64_t subgroups, int rank) {
  const auto subgroup = [&](int64_t index) {
    const Range part = split_range(group.count, index, subgroups);
    return Range{group.first + part.first, part.count};
  };
  int64_t own = 0;
  while (subgroup(own).first + subgroup(own).count <= rank) ++own;
  Round round{.own = subgroup(own)};
  const int64_t place = rank - round.own.first;
  for (int64_t index = 0; index < subgroups; ++index) {
    if (index == own) continue;
    const Range other = subgroup(index);
    round.sends.push_back({static_cast<int>(other.first + place % other.count), other});
    for (int64_t from = place; from < other.count; from += round.own.count) {
      round.receives.push_back({static_cast<int>(other.first + from), round.own});
    }
  }
  return round;
}

}  // namespace

std::vector<Round> collective_rounds(CollectiveKind kind, int rank, int members, bool may_relay) {
  int levels = 1;
  while (may_relay && std::pow(most_direct_members, levels) < members) ++levels;
  int64_t radix = levels == 1 ? members : 2;
  while (std::pow(radix, levels) < members) ++radix;

  std::vector<Round> scatters;
  for (Range group{0, members}; std::ssize(scatters) < levels; group = scatters.back().own) {
    scatters.push_back(scatter_round(group, std::min(radix, group.count), rank));
  }
  std::vector<Round> rounds = kind == CollectiveKind::AllGather ? std::vector<Round>() : scatters;
  if (kind == CollectiveKind::ReduceScatter) return rounds;
  for (const Round& scatter : scatters | std::views::reverse) {
    rounds.push_back({true, scatter.own, scatter.receives, scatter.sends});
  }
  return rounds;
}

}  // namespace actorpp::protocol
