#include <algorithm>
#include <limits>
#include <queue>
#include <utility>

#include "schedule/search_problem.hpp"
#include "schedule/timing.hpp"

namespace actorpp {
namespace {

using enum ActionKind;
constexpr double never = std::numeric_limits<double>::infinity();

class GreedyScheduler {
 public:
  GreedyScheduler(const SearchProblem& problem, const GreedyRule& rule)
      : problem_(problem), rule_(rule), stages_(problem.stages), pieces_(problem.pieces()) {
    schedule_ = {"", problem.chunks, problem.stage_of_piece};
    schedule_.actions.resize(problem.stages);
    const double pieces_a_stage = static_cast<double>(problem.pieces()) / problem.stages;
    for (int index = problem.pieces() - 1; index >= 0; --index) {
      Piece& piece = pieces_[index];
      const PieceCost& cost = problem.costs[index];
      const int later = problem.pieces() - 1 - index;
      piece.most_lead = 1 + static_cast<int>(rule.lead * later / pieces_a_stage);
      piece.memory = most_memory(cost);
      piece.activation_at.assign(problem.chunks + 1, index == 0 ? 0 : never);
      piece.gradient_at.assign(problem.chunks + 1, later == 0 ? 0 : never);
      Stage& stage = stages_[problem.stage_of_piece[index]];
      stage.pieces.push_back(index);
      stage.reserved += piece.memory;
    }
  }

  Schedule run() && {
    for (int stage = 0; stage < problem_.stages; ++stage) wake_ups_.emplace(0, stage);
    while (!wake_ups_.empty()) {
      const auto [now, stage] = wake_ups_.top();
      wake_ups_.pop();
      if (now < stages_[stage].free_at) continue;
      if (const std::optional<Action> action = choose(stages_[stage], now)) start(*action, now);
    }
    return std::move(schedule_);
  }

 private:
  struct Piece {
    int forwards = 0;
    int backwards = 0;
    int weights = 0;
    int most_lead = 1;
    double memory = 0;
    std::vector<double> activation_at;  // by microbatch
    std::vector<double> gradient_at;
  };
  struct Stage {
    std::vector<int> pieces;  // last first
    double free_at = 0;
    // Every piece keeps room for one microbatch, so the oldest can always finish.
    double reserved = 0;
    bool last_was_forward = false;
  };

  double forward_memory(const Piece& piece) const {
    return piece.forwards == piece.weights ? 0 : piece.memory;
  }

  std::optional<Action> choose(const Stage& stage, double now) const {
    std::optional<Action> forward;
    std::optional<Action> backward;
    std::optional<Action> weight;
    const auto keep_oldest = [](std::optional<Action>& best, const Action& action) {
      if (!best || action.microbatch < best->microbatch) best = action;
    };
    double next_input_at = never;
    bool short_of_memory = false;
    for (const int index : stage.pieces) {
      const Piece& piece = pieces_[index];
      if (piece.weights < piece.backwards) {
        keep_oldest(weight, {BackwardWeight, index, piece.weights});
      }
      if (piece.backwards < piece.forwards) {
        const double ready = piece.gradient_at[piece.backwards];
        next_input_at = std::min(next_input_at, ready);
        if (ready <= now) keep_oldest(backward, {BackwardInput, index, piece.backwards});
      }
      if (piece.forwards == problem_.chunks) continue;
      if (piece.forwards - piece.backwards == piece.most_lead) continue;
      const double ready = piece.activation_at[piece.forwards];
      if (piece.forwards > piece.weights && stage.reserved + piece.memory > problem_.memory_limit) {
        short_of_memory |= ready < never;
        continue;
      }
      next_input_at = std::min(next_input_at, ready);
      if (ready <= now) keep_oldest(forward, {Forward, index, piece.forwards});
    }

    using Prefer = GreedyRule::Prefer;
    const bool forward_first = rule_.prefer == Prefer::Forward ||
                               (rule_.prefer == Prefer::Alternating && !stage.last_was_forward);
    if (forward_first && forward) return forward;
    if (forward_first && short_of_memory && weight) return weight;
    if (backward) return backward;
    if (forward) return forward;
    if (!weight || short_of_memory) return weight;
    const double worth = rule_.gap * problem_.costs[weight->piece].backward_weight;
    return next_input_at - now >= worth ? weight : std::nullopt;
  }

  void start(const Action& action, double now) {
    const int stage_index = problem_.stage_of_piece[action.piece];
    Stage& stage = stages_[stage_index];
    Piece& piece = pieces_[action.piece];
    schedule_.actions[stage_index].push_back(action);
    stage.free_at = now + duration(action.kind, problem_.costs[action.piece]);
    wake_ups_.emplace(stage.free_at, stage_index);
    if (action.kind == BackwardWeight) {
      ++piece.weights;
      stage.reserved -= forward_memory(piece);
      return;
    }
    stage.last_was_forward = action.kind == Forward;
    if (action.kind == Forward) stage.reserved += forward_memory(piece);
    ++(action.kind == Forward ? piece.forwards : piece.backwards);

    const int next = output_piece(action, problem_.pieces());
    if (next < 0) return;
    const double arrival =
        stage.free_at + transfer_time(problem_.stage_of_piece, problem_.costs, action.piece, next);
    Piece& receiver = pieces_[next];
    (action.kind == Forward ? receiver.activation_at : receiver.gradient_at)[action.microbatch] =
        arrival;
    wake_ups_.emplace(arrival, problem_.stage_of_piece[next]);
  }

  using WakeUp = std::pair<double, int>;  // when, and which stage

  const SearchProblem& problem_;
  GreedyRule rule_;
  std::vector<Stage> stages_;
  std::vector<Piece> pieces_;
  std::priority_queue<WakeUp, std::vector<WakeUp>, std::greater<>> wake_ups_;
  Schedule schedule_;
};

}  // namespace

Schedule greedy_schedule(const SearchProblem& problem, const GreedyRule& rule) {
  return GreedyScheduler(problem, rule).run();
}

}  // namespace actorpp
