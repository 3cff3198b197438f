#include "schedule/timing.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "actorpp/error.hpp"

namespace actorpp {
namespace {

// Calls visit(stage, span) for every action that can run, and counts them by stage. A stage is
// taken up again only when something is sent to it, which keeps the time linear in the actions.
template <class Visit>
std::vector<size_t> run_actions(const Schedule& schedule, std::span<const PieceCost> costs,
                                const Visit& visit) {
  constexpr double not_sent = -1;
  const int pieces = schedule.pieces();
  std::vector<double> arrivals(size_t{2} * pieces * schedule.chunks, not_sent);
  const auto arrival = [&](int piece, const Action& action) -> double& {
    const size_t row = 2 * piece + (action.kind == ActionKind::Forward ? 0 : 1);
    return arrivals[row * schedule.chunks + action.microbatch];
  };

  std::vector<size_t> done(schedule.stages());
  std::vector<double> free_at(schedule.stages());
  std::vector<char> queued(schedule.stages(), 1);
  std::vector<int> queue(schedule.stages());
  std::iota(queue.rbegin(), queue.rend(), 0);
  while (!queue.empty()) {
    const int stage = queue.back();
    queue.pop_back();
    for (const auto& actions = schedule.actions[stage]; done[stage] < actions.size();
         ++done[stage]) {
      const Action& action = actions[done[stage]];
      const double ready = input_piece(action, pieces) < 0 ? 0 : arrival(action.piece, action);
      if (ready == not_sent) break;
      const double begin = std::max(ready, free_at[stage]);
      free_at[stage] = begin + duration(action.kind, costs[action.piece]);
      visit(stage, Span{action, begin, free_at[stage]});

      const int next = output_piece(action, pieces);
      if (next < 0) continue;
      arrival(next, action) =
          free_at[stage] + transfer_time(schedule.stage_of_piece, costs, action.piece, next);
      const int receiver = schedule.stage_of_piece[next];
      if (queued[receiver] == 0) queue.push_back(receiver);
      queued[receiver] = 1;
    }
    queued[stage] = 0;
  }
  return done;
}

}  // namespace

std::vector<PieceCost> equal_piece_costs(const std::vector<int>& stage_of_piece,
                                         const PieceCost& whole_share) {
  std::vector<int> pieces_on_stage;
  for (const int stage : stage_of_piece) {
    if (stage >= std::ssize(pieces_on_stage)) pieces_on_stage.resize(stage + 1);
    ++pieces_on_stage.at(stage);
  }
  std::vector<PieceCost> costs;
  for (const int stage : stage_of_piece) {
    PieceCost& cost = costs.emplace_back(whole_share);
    const double pieces = pieces_on_stage[stage];
    cost.forward /= pieces;
    cost.backward_input /= pieces;
    cost.backward_weight /= pieces;
    cost.memory /= pieces;
    if (cost.memory_until_weight) *cost.memory_until_weight /= pieces;
  }
  return costs;
}

Timing time_schedule(const Schedule& schedule, std::span<const PieceCost> costs,
                     KeepSpans keep_spans) {
  if (std::ssize(costs) != schedule.pieces()) {
    throw InputError(fmt::format("schedule {} has {} pieces, but {} costs were given",
                                 schedule.name, schedule.pieces(), costs.size()));
  }
  Timing timing;
  timing.busy.resize(schedule.stages());
  if (keep_spans == KeepSpans::Yes) timing.spans.resize(schedule.stages());
  std::vector<double> first_begin(schedule.stages(), -1);
  run_actions(schedule, costs, [&](int stage, const Span& span) {
    if (first_begin[stage] < 0) first_begin[stage] = span.begin;
    timing.busy[stage] += span.end - span.begin;
    timing.makespan = std::max(timing.makespan, span.end);
    timing.span = std::max(timing.span, span.end - first_begin[stage]);
    if (keep_spans == KeepSpans::Yes) timing.spans[stage].push_back(span);
  });
  for (const auto& actions : schedule.actions) {
    timing.peak_memory.push_back(peak_memory(actions, costs));
  }
  const double busy = std::accumulate(timing.busy.begin(), timing.busy.end(), 0.0);
  if (timing.makespan > 0) {
    timing.bubble = std::max(0.0, 1 - busy / schedule.stages() / timing.makespan);
  }
  return timing;
}

double peak_memory(std::span<const Action> actions, std::span<const PieceCost> costs) {
  double held = 0;
  double peak = 0;
  for (const Action& action : actions) {
    held += memory_change(action.kind, costs[action.piece]);
    peak = std::max(peak, held);
  }
  return peak;
}

std::vector<size_t> runnable_actions(const Schedule& schedule) {
  const std::vector<PieceCost> costs(schedule.pieces());
  return run_actions(schedule, costs, [](int, const Span&) {});
}

}  // namespace actorpp
