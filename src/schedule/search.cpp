#include "schedule/search.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <limits>

#include "actorpp/error.hpp"
#include "schedule/fixed.hpp"
#include "schedule/search_problem.hpp"
#include "schedule/timing.hpp"
#include "schedule/verify.hpp"

namespace actorpp {
namespace {

constexpr const char* origin = "schedule auto";
constexpr double infinity = std::numeric_limits<double>::infinity();

// The effort for one placement, in actions handled.
constexpr int64_t greedy_effort = 1'000'000;
constexpr int64_t greedy_effort_if_nothing_fits = 100'000'000;
constexpr int64_t refining_effort = 4'000'000;
constexpr int64_t fewest_useful_moves = 24;

struct Candidate {
  Schedule schedule;
  double time = infinity;  // of a step
  double peak_memory = infinity;

  bool found() const { return time < infinity; }
  bool shorter_than(double other) const { return time < other * (1 - rounding); }

  void keep_if_better(const SearchProblem& problem, Schedule other) {
    const Timing timing = time_schedule(other, problem.costs);
    const double peak = std::ranges::max(timing.peak_memory);
    if (peak > problem.memory_limit) return;
    const double its_time = problem.barrier ? timing.makespan : steady_period(other, problem.costs);
    Candidate rival{std::move(other), its_time, peak};
    if (shorter_than(rival.time)) return;
    if (rival.shorter_than(time) || rival.peak_memory < peak_memory * (1 - rounding)) {
      *this = std::move(rival);
    }
  }
};

// The most that a stage holds for one microbatch, which no order can go below.
double least_memory(const SearchProblem& problem, bool split_backward) {
  std::vector<double> held(problem.stages);
  for (int piece = 0; piece < problem.pieces(); ++piece) {
    const PieceCost& cost = problem.costs[piece];
    held[problem.stage_of_piece[piece]] += split_backward ? most_memory(cost) : cost.memory;
  }
  return std::ranges::max(held);
}

// 1F1B would give each stage a consecutive run of the pieces.
double memory_of_1f1b(const SearchProblem& problem) {
  std::vector<double> held(problem.stages);
  for (int piece = 0; piece < problem.pieces(); ++piece) {
    const auto stage = static_cast<int>(int64_t{piece} * problem.stages / problem.pieces());
    held[stage] += problem.costs[piece].memory * std::min(problem.stages - stage, problem.chunks);
  }
  return std::ranges::max(held);
}

// Every stage does all of its work, and after a barrier it first waits for the first forward.
double least_time(const SearchProblem& problem) {
  std::vector<double> ends =
      problem.barrier ? earliest_starts(problem) : std::vector<double>(problem.stages);
  for (int piece = 0; piece < problem.pieces(); ++piece) {
    const PieceCost& cost = problem.costs[piece];
    ends[problem.stage_of_piece[piece]] +=
        problem.chunks * (cost.forward + cost.backward_input + cost.backward_weight);
  }
  return std::ranges::max(ends);
}

Schedule one_microbatch_at_a_time(const SearchProblem& problem) {
  Schedule schedule{"", problem.chunks, problem.stage_of_piece};
  schedule.actions.resize(problem.stages);
  for (int microbatch = 0; microbatch < problem.chunks; ++microbatch) {
    const auto add = [&](ActionKind kind, int piece) {
      schedule.actions[problem.stage_of_piece[piece]].push_back({kind, piece, microbatch});
    };
    for (int piece = 0; piece < problem.pieces(); ++piece) add(ActionKind::Forward, piece);
    for (int piece = problem.pieces() - 1; piece >= 0; --piece) add(ActionKind::Backward, piece);
  }
  return schedule;
}

Candidate best_fixed(const SearchProblem& problem) {
  Candidate best;
  const int virtual_stages = problem.pieces() / problem.stages;
  for (const FixedSchedule& fixed : fixed_schedules()) {
    if (!fixed.overlaps && fixed.takes(virtual_stages) &&
        fixed.placement(problem.stages, virtual_stages) == problem.stage_of_piece) {
      best.keep_if_better(problem, fixed.generate(problem.stages, problem.chunks, virtual_stages));
    }
  }
  return best;
}

Candidate best_greedy(const SearchProblem& problem, int64_t least_effort) {
  using enum GreedyRule::Prefer;
  Candidate best;
  if (least_memory(problem, true) > problem.memory_limit) return best;
  // Each choice looks at all of its stage's pieces.
  const int64_t effort = problem.actions() * (problem.pieces() / problem.stages);
  int64_t tries = std::max<int64_t>(greedy_effort / effort, effort <= least_effort ? 1 : 0);
  for (const double gap : {0.5, 0.0, 1.0}) {
    for (const GreedyRule::Prefer prefer : {Alternating, Backward, Forward}) {
      for (const double lead : {3.0, 2.0, 1.0, 1.5, 2.5, static_cast<double>(problem.chunks)}) {
        if (tries-- == 0) return best;
        best.keep_if_better(problem, greedy_schedule(problem, {prefer, lead, gap}));
      }
    }
  }
  return best;
}

Candidate best_order(const SearchProblem& problem) {
  const double bound = least_time(problem) * (1 + rounding);
  Candidate best = best_fixed(problem);
  if (best.time <= bound) return best;
  const Candidate greedy = best_greedy(problem, best.found() ? 0 : greedy_effort_if_nothing_fits);

  // Refine both: they lead to different local minima, so the worse start may end better.
  std::vector<Schedule> starts;
  if (best.found()) starts.push_back(best.schedule);
  if (greedy.found()) starts.push_back(greedy.schedule);
  if (starts.empty()) starts.push_back(one_microbatch_at_a_time(problem));
  const int64_t moves = std::min(refining_effort / problem.actions(), 8 * problem.actions());
  for (Schedule& start : starts) {
    if (best.time <= bound) break;
    if (moves >= fewest_useful_moves) start = refined_schedule(problem, std::move(start), moves);
    best.keep_if_better(problem, std::move(start));
  }
  return best;
}

std::vector<std::vector<int>> allowed_placements(const ScheduleRequest& request) {
  if (!request.stage_of_piece.empty()) {
    check_placement(origin, request.stage_of_piece, request.stages);
    return {request.stage_of_piece};
  }
  if (request.virtual_stages || request.costs.empty()) {
    return searched_placements(request.stages, request.virtual_stages);
  }
  return searched_placements(request.stages,
                             std::max(1, static_cast<int>(request.costs.size()) / request.stages));
}

SearchProblem posed(const ScheduleRequest& request, std::vector<int> placement) {
  check_schedule_size(origin, request.stages, std::ssize(placement), request.chunks);
  SearchProblem problem{request.stages, request.chunks, std::move(placement), request.costs};
  problem.barrier = request.barrier;
  if (problem.costs.empty()) {
    problem.costs = equal_piece_costs(problem.stage_of_piece, request.whole_share);
  }
  check_costs(problem.costs, problem.pieces());
  const double usual_limit = std::max(least_memory(problem, false), memory_of_1f1b(problem));
  problem.memory_limit = request.memory_limit.value_or(usual_limit) * (1 + rounding);
  return problem;
}

}  // namespace

std::vector<double> earliest_starts(const SearchProblem& problem) {
  std::vector<double> starts(problem.stages, infinity);
  double reached_at = 0;
  for (int piece = 0; piece < problem.pieces(); ++piece) {
    if (piece > 0) {
      reached_at += transfer_time(problem.stage_of_piece, problem.costs, piece - 1, piece);
    }
    double& start = starts[problem.stage_of_piece[piece]];
    start = std::min(start, reached_at);
    reached_at += problem.costs[piece].forward;
  }
  return starts;
}

std::vector<std::vector<int>> searched_placements(int stages, std::optional<int> virtual_stages) {
  std::vector<std::vector<int>> placements;
  for (const int pieces : {1, 2}) {
    if (pieces > 1 && stages == 1) break;
    for (const auto place : {v_placement, looped_placement}) {
      std::vector<int> placement = place(stages, virtual_stages.value_or(pieces));
      if (std::ranges::count(placements, placement) == 0) placements.push_back(placement);
    }
  }
  return placements;
}

Schedule search_schedule(const ScheduleRequest& request) {
  std::vector<SearchProblem> problems;
  for (std::vector<int>& placement : allowed_placements(request)) {
    if (!problems.empty() && std::ssize(placement) * request.chunks > max_schedule_forwards) break;
    problems.push_back(posed(request, std::move(placement)));
  }
  // The most promising comes first, so that the bounds can rule the others out.
  std::ranges::stable_sort(problems, {}, least_time);

  Candidate best;
  double needed = infinity;
  for (const SearchProblem& problem : problems) {
    const double least = least_memory(problem, false);
    needed = std::min(needed, least);
    if (!(least <= problem.memory_limit)) continue;
    if (best.time <= least_time(problem) * (1 + rounding)) break;
    if (Candidate found = best_order(problem); found.shorter_than(best.time)) {
      best = std::move(found);
    }
  }
  if (best.found()) return std::move(best.schedule);
  throw InputError(
      fmt::format("{}: the memory limit is {:g}, but one microbatch needs {:g}; raise it", origin,
                  *request.memory_limit, needed));
}

}  // namespace actorpp
