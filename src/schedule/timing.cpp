#include "schedule/timing.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "actorpp/error.hpp"

namespace actorpp {
namespace {

constexpr double max_cost = 1e100;  // so that no sum overflows

constexpr int most_steady_steps = 32;
constexpr int64_t steady_effort = 1 << 20;  // in forwards timed

// Calls visit(stage, span) for every action that can run, and returns `runnable_actions`. A stage
// is taken up again only when something is sent to it, which keeps the time linear in the actions.
template <class Visit>
std::vector<size_t> run_actions(const Schedule& schedule, std::span<const PieceCost> costs,
                                std::span<const double> sizes, std::vector<double>& free_at,
                                const Visit& visit) {
  constexpr double not_sent = -1;
  const int pieces = schedule.pieces();
  std::vector<double> arrivals(size_t{2} * pieces * schedule.chunks, not_sent);
  const auto arrival = [&](int piece, const Action& action) -> double& {
    const size_t row = 2 * piece + (action.kind == ActionKind::Forward ? 0 : 1);
    return arrivals[row * schedule.chunks + action.microbatch];
  };

  std::vector<size_t> done(schedule.stages());
  std::vector<size_t> ready(schedule.stages());  // ahead of `done` where a pair has one input
  std::vector<char> queued(schedule.stages(), 1);
  std::vector<int> queue(schedule.stages());
  std::iota(queue.rbegin(), queue.rend(), 0);
  const auto send_result = [&](int stage, const Action& action) {
    const int next = output_piece(action, pieces);
    if (next < 0) return;
    arrival(next, action) =
        free_at[stage] + transfer_time(schedule.stage_of_piece, costs, action.piece, next);
    const int receiver = schedule.stage_of_piece[next];
    if (std::exchange(queued[receiver], 1) == 0) queue.push_back(receiver);
  };
  while (!queue.empty()) {
    const int stage = queue.back();
    queue.pop_back();
    for (const auto& actions = schedule.actions[stage]; ready[stage] < actions.size();) {
      const Action& last = actions[ready[stage]];
      const double input_at = input_piece(last, pieces) < 0 ? 0 : arrival(last.piece, last);
      if (input_at == not_sent) break;
      free_at[stage] = std::max(free_at[stage], input_at);
      if (begins_pair(schedule, stage, ready[stage]++)) continue;
      for (size_t index = done[stage]; index < ready[stage]; ++index) {
        const double begin = free_at[stage];
        const double size = sizes.empty() ? 1 : sizes[actions[index].microbatch];
        free_at[stage] += size * action_seconds(schedule, stage, index, costs);
        visit(stage, Span{actions[index], begin, free_at[stage]});
      }
      for (; done[stage] < ready[stage]; ++done[stage]) send_result(stage, actions[done[stage]]);
    }
    queued[stage] = 0;
  }
  return ready;
}

double mean_busy(const Timing& timing) {
  return std::accumulate(timing.busy.begin(), timing.busy.end(), 0.0) /
         static_cast<double>(timing.busy.size());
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
    cost.forward_exchange /= pieces;
    cost.backward_exchange /= pieces;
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
  if (timing_.makespan > 0)
    timing_.bubble = std::max(0.0, 1 - mean_busy(timing_) / timing_.makespan);
  return std::move(timing_);
}

Timing time_schedule(const Schedule& schedule, std::span<const PieceCost> costs,
                     KeepSpans keep_spans, std::span<const double> sizes) {
  TimingRecorder recorder(schedule, costs, keep_spans);
  std::vector<double> free_at(schedule.stages());
  run_actions(schedule, costs, sizes, free_at,
              [&](int stage, const Span& span) { recorder.add(stage, span); });
  return std::move(recorder).finish();
}

// Over any number of steps, the stage that advances most bounds the period from above, and the one
// that advances least from below.
double steady_period(const Schedule& schedule, std::span<const PieceCost> costs,
                     std::span<const double> sizes, const StepTails& tails) {
  const int64_t steps = std::clamp<int64_t>(steady_effort / schedule.pieces() / schedule.chunks, 3,
                                            most_steady_steps);
  std::vector<double> free_at(schedule.stages());
  std::vector<std::vector<double>> ends = {free_at};
  double upper = HUGE_VAL;
  double lower = 0;
  while (std::ssize(ends) <= steps && lower < upper * (1 - 1e-9)) {
    run_actions(schedule, costs, sizes, free_at, [](int, const Span&) {});
    double last_tied = 0;
    for (const int stage : tails.tied_stages) last_tied = std::max(last_tied, free_at[stage]);
    for (const int stage : tails.tied_stages) free_at[stage] = last_tied;
    std::ranges::transform(tails.seconds, free_at, free_at.begin(), std::plus());
    std::vector<double> advances(free_at.size());
    for (size_t since = 0; since < ends.size(); ++since) {
      std::ranges::transform(free_at, ends[since], advances.begin(), std::minus());
      const auto [least, most] = std::ranges::minmax(advances);
      upper = std::min(upper, most / static_cast<double>(ends.size() - since));
      lower = std::max(lower, least / static_cast<double>(ends.size() - since));
    }
    ends.push_back(free_at);
  }
  return upper;
}

void set_period(Timing& timing, double period) {
  timing.period = period;
  if (period > 0) timing.bubble = std::max(0.0, 1 - mean_busy(timing) / period);
}

double action_seconds(const Schedule& schedule, int stage, size_t index,
                      std::span<const PieceCost> costs) {
  const std::vector<Action>& actions = schedule.actions[stage];
  const auto seconds = [&](const Action& action) {
    return duration(action.kind, costs[action.piece]);
  };
  const auto exchange = [&](const Action& action) {
    const PieceCost& cost = costs[action.piece];
    return action.kind == ActionKind::Forward ? cost.forward_exchange : cost.backward_exchange;
  };
  const Action& own = actions[index];
  const size_t forward = own.kind == ActionKind::Forward ? index : index - 1;
  if (!begins_pair(schedule, stage, forward)) return seconds(own);
  const Action& other = actions[forward == index ? index + 1 : forward];
  return seconds(own) - std::min(exchange(own), seconds(other) - exchange(other));
}

void check_costs(std::span<const PieceCost> costs, int pieces) {
  if (std::ssize(costs) != pieces) {
    throw InputError(fmt::format("{} costs were given for {} pieces; give one for each piece",
                                 costs.size(), pieces));
  }
  for (const PieceCost& cost : costs) {
    for (const double value :
         {cost.forward, cost.backward_input, cost.backward_weight, cost.transfer, cost.memory,
          cost.memory_until_weight.value_or(0), cost.forward_exchange, cost.backward_exchange}) {
      if (value >= 0 && value <= max_cost) continue;
      throw InputError(fmt::format("piece {} has a cost of {}; costs are from 0 to {}",
                                   &cost - costs.data(), value, max_cost));
    }
    if (cost.forward_exchange > cost.forward || cost.backward_exchange > cost.backward_input) {
      throw InputError(
          fmt::format("piece {} has an exchange longer than the action that includes it",
                      &cost - costs.data()));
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
  std::vector<double> free_at(schedule.stages());
  return run_actions(schedule, costs, {}, free_at, [](int, const Span&) {});
}

}  // namespace actorpp
