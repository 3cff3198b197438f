#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "actorpp/schedule.hpp"

namespace actorpp {

/// Sums that differ by less than this part count as equal.
inline constexpr double rounding = 1e-9;

/// The most that a microbatch holds in a piece whose backward is split.
inline double most_memory(const PieceCost& cost) {
  return std::max(cost.memory, cost.memory_until_weight.value_or(0));
}

/// One placement, for which `auto` seeks the best order.
struct SearchProblem {
  int stages = 1;
  int chunks = 1;
  std::vector<int> stage_of_piece;
  std::vector<PieceCost> costs;
  double memory_limit = 0;
  bool barrier = true;  // without it, the step's time is the period

  int pieces() const { return static_cast<int>(stage_of_piece.size()); }
  int64_t actions() const { return int64_t{3} * pieces() * chunks; }
};

/// By stage, when the first microbatch reaches it.
std::vector<double> earliest_starts(const SearchProblem& problem);

/// How a free stage picks among the actions whose input has come.
struct GreedyRule {
  enum class Prefer : uint8_t { Alternating, Backward, Forward };
  Prefer prefer = Prefer::Alternating;
  /// A piece's forwards lead its backwards by at most this many for each stage's worth of pieces
  /// after it, plus one.
  double lead = 1;
  /// A W starts in a gap of at least this part of its own time, though it may delay what follows.
  double gap = 0;
};

/// Plays a step through, with every stage following `rule`. It cannot deadlock, and keeps to the
/// limit if one microbatch of each stage's pieces does.
Schedule greedy_schedule(const SearchProblem& problem, const GreedyRule& rule);

/// The best order that `moves` local changes reach from `start`, which keeps to the limit.
Schedule refined_schedule(const SearchProblem& problem, Schedule start, int64_t moves);

}  // namespace actorpp
