// Tabu search on the critical path, as for a job shop (Balas and Vazacopoulos, 1998), with each
// stage's memory as a further constraint on its order.
#include <algorithm>
#include <array>
#include <limits>
#include <numeric>
#include <random>

#include "schedule/search_problem.hpp"
#include "schedule/timing.hpp"

namespace actorpp {
namespace {

constexpr int none = 0;  // a node that takes no time, in place of an absent neighbour
constexpr int longest_move = 6;
constexpr int shortest_ban = 24;
constexpr size_t ban_slots = size_t{1} << 14;

struct Node {
  Action action;
  int stage = 0;
  int position = 0;
  int input = none;
  int output = none;
  double input_transfer = 0;
  double duration = 0;
  double memory_change = 0;

  double end = 0;   // at the earliest
  double tail = 0;  // the longest path from its start to the end of the step
  double held = 0;  // by its stage, after it
  int64_t pass = 0;
};

/// Takes the action at `from` in a stage's order out, and puts it in at `to`.
struct Move {
  int stage = 0;
  int from = 0;
  int to = 0;
};

template <class Iterator>
void shift(Iterator first, int from, int to) {
  if (from < to) {
    std::rotate(first + from, first + from + 1, first + to + 1);
  } else {
    std::rotate(first + to, first + from, first + from + 1);
  }
}

class Refiner {
 public:
  Refiner(const SearchProblem& problem, const Schedule& start)
      : problem_(problem),
        nodes_(1),
        orders_(problem.stages),
        last_tails_(problem.stages),
        banned_until_(ban_slots) {
    // Without a barrier the longest span counts, so a stage that starts early has to end early.
    if (!problem.barrier) {
      last_tails_ = earliest_starts(problem);
      const double latest = std::ranges::max(last_tails_);
      for (double& tail : last_tails_) tail = latest - tail;
    }
    std::vector<int> senders(size_t{2} * problem.pieces() * problem.chunks);
    const auto sender = [&](int piece, const Action& action) -> int& {
      const size_t row = 2 * piece + (action.kind == ActionKind::Forward ? 0 : 1);
      return senders[row * problem.chunks + action.microbatch];
    };
    for (int stage = 0; stage < problem.stages; ++stage) {
      for (const Action& action : start.actions[stage]) {
        const int id = static_cast<int>(nodes_.size());
        const PieceCost& cost = problem.costs[action.piece];
        nodes_.push_back({.action = action,
                          .stage = stage,
                          .duration = duration(action.kind, cost),
                          .memory_change = memory_change(action.kind, cost)});
        orders_[stage].push_back(id);
        if (action.kind != ActionKind::BackwardWeight) sender(action.piece, action) = id;
      }
    }
    for (int id = 1; id < std::ssize(nodes_); ++id) {
      Node& node = nodes_[id];
      const int piece = input_piece(node.action, problem.pieces());
      if (piece < 0) continue;
      node.input = sender(piece, node.action);
      node.input_transfer =
          transfer_time(problem.stage_of_piece, problem.costs, piece, node.action.piece);
      nodes_[node.input].output = id;
    }
  }

  std::vector<std::vector<Action>> run(int64_t moves) {
    measure();
    std::vector<std::vector<int>> best = orders_;
    double shortest = makespan_;
    for (turn_ = 1; turn_ <= moves; ++turn_) {
      const std::optional<Move> move = choose_move(shortest);
      if (!move) continue;
      apply(*move);
      if (!measure()) {
        apply({move->stage, move->to, move->from});
        measure();
      }
      if (makespan_ < shortest * (1 - rounding)) {
        shortest = makespan_;
        best = orders_;
      }
    }
    std::vector<std::vector<Action>> actions(problem_.stages);
    for (int stage = 0; stage < problem_.stages; ++stage) {
      for (const int id : best[stage]) actions[stage].push_back(nodes_[id].action);
    }
    return actions;
  }

 private:
  const Node& at(int stage, int position) const {
    const std::vector<int>& order = orders_[stage];
    return nodes_[position >= 0 && position < std::ssize(order) ? order[position] : none];
  }
  double input_ready(const Node& node) const {
    return nodes_[node.input].end + node.input_transfer;
  }
  double output_tail(const Node& node) const {
    return nodes_[node.output].input_transfer + nodes_[node.output].tail;
  }

  // Times every node from both ends. False if the order deadlocks.
  bool measure() {
    nodes_[none].pass = ++pass_;
    sorted_.clear();
    makespan_ = 0;
    std::vector<int> done(problem_.stages);
    std::vector<int> queue(problem_.stages);
    std::iota(queue.rbegin(), queue.rend(), 0);
    while (!queue.empty()) {
      const int stage = queue.back();
      queue.pop_back();
      const std::vector<int>& order = orders_[stage];
      const Node* previous = &at(stage, done[stage] - 1);
      for (int& position = done[stage]; position < std::ssize(order); ++position) {
        Node& node = nodes_[order[position]];
        if (nodes_[node.input].pass != pass_) break;
        node.pass = pass_;
        node.position = position;
        node.end = std::max(previous->end, input_ready(node)) + node.duration;
        node.held = previous->held + node.memory_change;
        previous = &node;
        sorted_.push_back(order[position]);
        const int receiver = nodes_[node.output].stage;
        if (node.output != none && receiver != stage &&
            orders_[receiver][done[receiver]] == node.output) {
          queue.push_back(receiver);
        }
      }
      makespan_ = std::max(makespan_, previous->end + last_tails_[stage]);
    }
    std::vector<double> tails = last_tails_;
    for (auto id = sorted_.rbegin(); id != sorted_.rend(); ++id) {
      Node& node = nodes_[*id];
      node.tail = tails[node.stage] =
          node.duration + std::max(tails[node.stage], output_tail(node));
    }
    return sorted_.size() + 1 == nodes_.size();
  }

  // Calls visit(stage, first, last) for each unbroken run on one stage of a random critical path.
  template <class Visit>
  void for_critical_runs(const Visit& visit) {
    const double slack = makespan_ * 1e-12;
    int stage = static_cast<int>(random_() % problem_.stages);
    while (nodes_[orders_[stage].back()].end + last_tails_[stage] < makespan_) {
      stage = (stage + 1) % problem_.stages;
    }
    const Node* node = &nodes_[orders_[stage].back()];
    for (int last = node->position;;) {
      const Node& previous = at(node->stage, node->position - 1);
      const double lead = input_ready(*node) - previous.end;
      const bool sent = node->input != none && nodes_[node->input].stage != node->stage;
      const bool by_input =
          sent && (node->position == 0 || lead > slack || (lead >= -slack && random_() % 2 == 0));
      if (!by_input && node->position > 0) {
        node = &previous;
        continue;
      }
      visit(node->stage, node->position, last);
      if (!by_input) return;
      node = &nodes_[node->input];
      last = node->position;
    }
  }

  // Only a change at either end of a run can shorten the path.
  std::optional<Move> choose_move(double shortest) {
    std::optional<Move> best;
    double best_estimate = std::numeric_limits<double>::infinity();
    int ties = 0;
    const auto consider = [&](const Move& move) {
      const std::optional<double> estimate = estimate_makespan(move);
      if (!estimate || *estimate > best_estimate) return;
      if (*estimate >= shortest * (1 - rounding) && banned(move)) return;
      ties = *estimate < best_estimate ? 1 : ties + 1;
      best_estimate = *estimate;
      if (random_() % ties == 0) best = move;
    };
    for_critical_runs([&](int stage, int first, int last) {
      for (int distance = 1; distance <= std::min(longest_move, last - first); ++distance) {
        consider({stage, first, first + distance});
        consider({stage, last, last - distance});
        if (distance == 1) continue;
        consider({stage, first + distance, first});
        consider({stage, last - distance, last});
      }
    });
    return best;
  }

  // Calls visit(earlier, later) for each pair whose order the move reverses.
  template <class Visit>
  bool any_reversed(const Move& move, const Visit& visit) const {
    const std::vector<int>& order = orders_[move.stage];
    for (int other = move.from + 1; other <= move.to; ++other) {
      if (visit(order[move.from], order[other])) return true;
    }
    for (int other = move.to; other < move.from; ++other) {
      if (visit(order[other], order[move.from])) return true;
    }
    return false;
  }

  bool must_precede(const Node& earlier, const Node& later) const {
    const Action& a = earlier.action;
    const Action& b = later.action;
    if (a.piece == b.piece && (a.kind == b.kind || a.microbatch == b.microbatch)) return true;
    if (earlier.output == none || later.input == none) return false;
    if (&nodes_[earlier.output] == &later || earlier.output == later.input) return true;
    // A path through other stages would take at least this long, seen from either end.
    const Node& sent = nodes_[earlier.output];
    const Node& awaited = nodes_[later.input];
    return sent.end <= awaited.end - awaited.duration && sent.tail - sent.duration >= awaited.tail;
  }

  // The longest path through the moved actions, or nothing if the move is not allowed.
  std::optional<double> estimate_makespan(const Move& move) const {
    if (any_reversed(move, [&](int a, int b) { return must_precede(nodes_[a], nodes_[b]); })) {
      return std::nullopt;
    }
    const int first = std::min(move.from, move.to);
    const int count = std::abs(move.from - move.to) + 1;
    std::array<int, longest_move + 1> window{};
    std::copy_n(orders_[move.stage].begin() + first, count, window.begin());
    shift(window.begin(), move.from - first, move.to - first);

    double end = at(move.stage, first - 1).end;
    double held = at(move.stage, first - 1).held;
    double longest = 0;
    for (int index = 0; index < count; ++index) {
      const Node& node = nodes_[window[index]];
      held += node.memory_change;
      if (held > problem_.memory_limit) return std::nullopt;
      end = std::max(end, input_ready(node)) + node.duration;
      longest = std::max(longest, end + output_tail(node));
    }
    return std::max(longest,
                    end + std::max(at(move.stage, first + count).tail, last_tails_[move.stage]));
  }

  static size_t ban_slot(int earlier, int later) {
    return (static_cast<size_t>(earlier) * 40503 + later) % ban_slots;
  }

  bool banned(const Move& move) const {
    return any_reversed(move, [&](int a, int b) { return banned_until_[ban_slot(a, b)] > turn_; });
  }

  void apply(const Move& move) {
    const int64_t until = turn_ + shortest_ban + static_cast<int64_t>(random_() % shortest_ban);
    any_reversed(move, [&](int earlier, int later) {
      banned_until_[ban_slot(later, earlier)] = until;
      return false;
    });
    shift(orders_[move.stage].begin(), move.from, move.to);
  }

  const SearchProblem& problem_;
  std::vector<Node> nodes_;
  std::vector<std::vector<int>> orders_;  // by stage
  std::vector<double> last_tails_;        // by stage: what counts after its last action
  std::vector<int> sorted_;               // each node after all that it waits for
  std::vector<int64_t> banned_until_;     // by pair: the turn from which it may be reversed
  std::mt19937 random_;
  double makespan_ = 0;
  int64_t pass_ = 0;
  int64_t turn_ = 0;
};

}  // namespace

Schedule refined_schedule(const SearchProblem& problem, Schedule start, int64_t moves) {
  start.actions = Refiner(problem, start).run(moves);
  return start;
}

}  // namespace actorpp
