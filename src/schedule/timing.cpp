#include "schedule/timing.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "actorpp/error.hpp"

namespace actorpp {
namespace {

constexpr double max_cost = 1e100;  // so that no sum overflows

// Calls visit(stage, span) for every action that can run, and counts them by stage. A stage is
// taken up again only when something is sent to it, which keeps the time linear in the actions.
template <class Visit>
std::vector<size_t> run_actions(const Schedule& schedule, std::span<const PieceCost> costs,
                                std::span<const double> sizes, const Visit& visit) {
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
      const double size = sizes.empty() ? 1 : sizes[action.microbatch];
      free_at[stage] = begin + size * duration(action.kind, costs[action.piece]);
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

TimingRecorder::TimingRecorder(const Schedule& schedule, std::span<const PieceCost> costs,
                               KeepSpans keep_spans)
    : costs_(costs), first_begin_(schedule.stages(), -1), held_(schedule.stages()) {
  check_costs(costs, schedule.pieces());
  timing_.busy.resize(schedule.stages());
  timing_.peak_memory.resize(schedule.stages());
  if (keep_spans == KeepSpans::Yes) timing_.spans.resize(schedule.stages());
}

void TimingRecorder::add(int stage, const Span& span) {
  if (first_begin_[stage] < 0) first_begin_[stage] = span.begin;
  held_[stage] += memory_change(span.action.kind, costs_[span.action.piece]);
  timing_.peak_memory[stage] = std::max(timing_.peak_memory[stage], held_[stage]);
  timing_.busy[stage] += span.end - span.begin;
  timing_.makespan = std::max(timing_.makespan, span.end);
  timing_.span = std::max(timing_.span, span.end - first_begin_[stage]);
  if (!timing_.spans.empty()) timing_.spans[stage].push_back(span);
}

Timing TimingRecorder::finish() && {
  const double mean_busy = std::accumulate(timing_.busy.begin(), timing_.busy.end(), 0.0) /
                           static_cast<double>(timing_.busy.size());
  if (timing_.makespan > 0) timing_.bubble = std::max(0.0, 1 - mean_busy / timing_.makespan);
  return std::move(timing_);
}

Timing time_schedule(const Schedule& schedule, std::span<const PieceCost> costs,
                     KeepSpans keep_spans, std::span<const double> sizes) {
  TimingRecorder recorder(schedule, costs, keep_spans);
  run_actions(schedule, costs, sizes,
              [&](int stage, const Span& span) { recorder.add(stage, span); });
  return std::move(recorder).finish();
}

void check_costs(std::span<const PieceCost> costs, int pieces) {
  if (std::ssize(costs) != pieces) {
    throw InputError(fmt::format("{} costs were given for {} pieces; give one for each piece",
                                 costs.size(), pieces));
  }
  for (const PieceCost& cost : costs) {
    for (const double value : {cost.forward, cost.backward_input, cost.backward_weight,
                               cost.transfer, cost.memory, cost.memory_until_weight.value_or(0)}) {
      if (value >= 0 && value <= max_cost) continue;
      throw InputError(fmt::format("piece {} has a cost of {}; costs are from 0 to {}",
                                   &cost - costs.data(), value, max_cost));
    }
  }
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
  return run_actions(schedule, costs, {}, [](int, const Span&) {});
}

}  // namespace actorpp
