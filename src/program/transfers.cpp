#include <algorithm>
#include <map>
#include <tuple>

#include "program/lower.hpp"
#include "schedule/timing.hpp"

namespace actorpp {
namespace {

/// `index` itself, unless that action begins an overlapped pair.
size_t last_of_pair(const Schedule& schedule, int stage, size_t index) {
  return begins_pair(schedule, stage, index) ? index + 1 : index;
}

}  // namespace

std::vector<Program> transfers_when_needed(const Schedule& schedule, int stage) {
  const std::vector<Action>& actions = schedule.actions[stage];
  std::vector<Program> transfers(actions.size() + 1);
  for (size_t index = 0; index < actions.size(); ++index) {
    const Action& action = actions[index];
    StageInput input = input_of(action);
    if (const int from = input_piece(action, schedule.pieces()); from >= 0) {
      const bool ends_pair = index > 0 && begins_pair(schedule, stage, index - 1);
      transfers[ends_pair ? index - 1 : index].emplace_back(
          Receive{schedule.stage_of_piece[from], input});
    }
    input.piece = output_piece(action, schedule.pieces());
    if (input.piece < 0) continue;
    transfers[last_of_pair(schedule, stage, index) + 1].emplace_back(
        Send{schedule.stage_of_piece[input.piece], input});
  }
  return transfers;
}

// The order is that of the times at which the results would be ready if all pieces cost the same.
std::vector<Program> transfers_in_global_order(const Schedule& schedule, int stage) {
  const std::vector<PieceCost> costs(schedule.pieces());
  const Timing timing = time_schedule(schedule, costs, KeepSpans::Yes);

  // Of equal times, every second stage boundary goes first, so that no chain of waits forms.
  std::multimap<std::tuple<double, int, int>, Instruction> ordered;
  for (int from = 0; from < schedule.stages(); ++from) {
    for (size_t index = 0; index < timing.spans[from].size(); ++index) {
      const Span& span = timing.spans[from][index];
      StageInput input = input_of(span.action);
      input.piece = output_piece(span.action, schedule.pieces());
      if (input.piece < 0) continue;
      const int to = schedule.stage_of_piece[input.piece];
      const std::tuple key(timing.spans[from][last_of_pair(schedule, from, index)].end,
                           std::min(from, to) % 2, from);
      if (from == stage) ordered.emplace(key, Send{to, input});
      if (to == stage) ordered.emplace(key, Receive{from, input});
    }
  }

  const std::vector<Span>& spans = timing.spans[stage];
  std::vector<Program> transfers(spans.size() + 1);
  for (const auto& [key, instruction] : ordered) {
    const size_t next =
        std::ranges::lower_bound(spans, std::get<0>(key), {}, &Span::begin) - spans.begin();
    transfers[next == 0 ? 0 : last_of_pair(schedule, stage, next - 1) + 1].push_back(instruction);
  }
  return transfers;
}

}  // namespace actorpp
