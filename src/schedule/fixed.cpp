#include "schedule/fixed.hpp"

#include <algorithm>
#include <array>
#include <deque>
#include <initializer_list>
#include <utility>

namespace actorpp {

/// Writes down one stage's actions. It numbers the microbatches itself and drops those past the
/// last, so that a pattern drawn for a full pipeline holds for any number of chunks.
class StageOrder {
 public:
  /// An action on one of the stage's own pieces, counted from 0.
  struct Step {
    ActionKind kind = ActionKind::Forward;
    int local_piece = 0;
  };

  StageOrder(int stage, int stages, int chunks, std::vector<int> pieces)
      : stage_(stage),
        stages_(stages),
        chunks_(chunks),
        pieces_(std::move(pieces)),
        next_microbatch_(pieces_.size()) {}

  int stage() const { return stage_; }
  int stages() const { return stages_; }
  int later_stages() const { return stages_ - 1 - stage_; }
  int chunks() const { return chunks_; }
  int local_pieces() const { return static_cast<int>(pieces_.size()); }

  /// Returns false if there was none left to add.
  bool add(Step step) {
    std::array<int, 3>& next = next_microbatch_[step.local_piece];
    const bool fused = step.kind == ActionKind::Backward;
    int& microbatch = next[static_cast<size_t>(fused ? ActionKind::BackwardInput : step.kind)];
    if (microbatch == chunks_) return false;
    actions_.push_back({step.kind, pieces_[step.local_piece], microbatch++});
    if (fused) ++next[static_cast<size_t>(ActionKind::BackwardWeight)];
    return true;
  }
  void add_pair(Step forward, Step backward) {
    const bool has_forward = add(forward);
    if (add(backward) && has_forward) overlapped_.push_back(static_cast<int>(actions_.size()) - 2);
  }
  void repeat(int times, std::initializer_list<Step> steps) {
    for (int time = 0; time < std::min(times, chunks_); ++time) {
      for (const Step step : steps) add(step);
    }
  }
  void move_into(Schedule& schedule) {
    schedule.actions.push_back(std::move(actions_));
    if (overlapped_.empty()) return;
    schedule.overlapped.resize(stages_);
    schedule.overlapped[stage_] = std::move(overlapped_);
  }

 private:
  int stage_;
  int stages_;
  int chunks_;
  std::vector<int> pieces_;
  std::vector<std::array<int, 3>> next_microbatch_;  // by local piece, and F, B or W
  std::vector<Action> actions_;
  std::vector<int> overlapped_;
};

namespace {

void order_gpipe(StageOrder& order) {
  for (int piece = 0; piece < order.local_pieces(); ++piece) {
    order.repeat(order.chunks(), {{ActionKind::Forward, piece}});
  }
  for (int piece = order.local_pieces() - 1; piece >= 0; --piece) {
    order.repeat(order.chunks(), {{ActionKind::Backward, piece}});
  }
}

void order_1f1b(StageOrder& order) {
  order.repeat(order.later_stages(), {{ActionKind::Forward}});
  order.repeat(order.chunks(), {{ActionKind::Forward}, {ActionKind::Backward}});
}

// Narayanan et al., arXiv 2104.04473. A round of microbatches passes through each piece in turn.
void order_interleaved(StageOrder& order) {
  if (order.local_pieces() == 1) return order_1f1b(order);

  // A round shorter than the pipeline would stall it, so left-over chunks lengthen the first
  // rounds.
  const int rounds = std::max(1, order.chunks() / order.stages());
  const auto round_length = [&](int round) {
    return order.chunks() / rounds + (round < order.chunks() % rounds ? 1 : 0);
  };
  std::vector<int> pieces;
  for (int round = 0; round < rounds; ++round) {
    for (int piece = 0; piece < order.local_pieces(); ++piece) {
      pieces.insert(pieces.end(), round_length(round), piece);
    }
  }

  const int forwards = static_cast<int>(pieces.size());
  const int last_piece = order.local_pieces() - 1;
  const int warm_up = last_piece * round_length(0) + 2 * order.later_stages();
  for (int turn = 0; turn < forwards + warm_up; ++turn) {
    if (turn < forwards) order.add({ActionKind::Forward, pieces[turn]});
    if (turn >= warm_up) order.add({ActionKind::Backward, last_piece - pieces[turn - warm_up]});
  }
}

// Qi et al., arXiv 2401.10241. The later a stage, the longer it puts off its weight gradients,
// which then fill the time in which 1F1B drains.
void order_handcrafted(StageOrder& order, int depth) {
  using enum ActionKind;
  order.repeat(depth * order.later_stages(), {{Forward}});
  order.repeat(depth * order.stage(), {{Forward}, {BackwardInput}});
  order.repeat(order.chunks(), {{Forward}, {BackwardInput}, {BackwardWeight}});
}

void order_zb_h1(StageOrder& order) { order_handcrafted(order, 1); }
void order_zb_h2(StageOrder& order) { order_handcrafted(order, 2); }

// Qi et al., arXiv 2401.10241, section 6. A microbatch goes down the stages and comes back up.
void order_zbv(StageOrder& order) {
  using enum ActionKind;
  constexpr StageOrder::Step f_down{Forward, 0};
  constexpr StageOrder::Step b_down{BackwardInput, 0};
  constexpr StageOrder::Step w_down{BackwardWeight, 0};
  constexpr StageOrder::Step f_up{Forward, 1};
  constexpr StageOrder::Step b_up{BackwardInput, 1};
  constexpr StageOrder::Step w_up{BackwardWeight, 1};
  const int earlier = order.stage();
  const int later = order.later_stages();
  const int steady = std::max(order.chunks() - order.stages(), order.stages() - 1);

  order.repeat(2 * later + 1, {f_down});
  order.repeat(earlier, {f_up, f_down});
  order.repeat(later + 1, {f_up, b_up, w_up});
  order.repeat(steady, {f_down, b_down, w_down, f_up, b_up, w_up});
  order.repeat(earlier, {b_down, b_up});
  order.repeat(later + 1, {b_down, w_down});
  order.repeat(earlier, {w_up});
  order.repeat(earlier, {w_down});
}

// DeepSeek's DualPipe (arXiv 2412.19437), cut in half to a V. In the steady phase each forward
// overlaps a fused backward of the stage's other piece.
void order_dualpipev(StageOrder& order) {
  using enum ActionKind;
  constexpr int down = 0;
  constexpr int up = 1;
  const int earlier = order.stage();
  const int later = order.later_stages();

  order.repeat(2 * later, {{Forward, down}});
  order.repeat(earlier + 1, {{Forward, down}, {Forward, up}});
  order.repeat(later, {{BackwardInput, up}, {BackwardWeight, up}, {Forward, up}});
  const int steady = std::max(0, order.chunks() - 2 * order.stages()) + earlier + 1;
  for (int turn = 0; turn < steady; ++turn) {
    // Paired, the turning stage's first backward would leave a forward later.
    if (turn == 0 && later == 0 && earlier > 0) {
      order.repeat(1, {{Forward, down}, {Backward, up}});
    } else {
      order.add_pair({Forward, down}, {Backward, up});
    }
    order.add_pair({Forward, up}, {Backward, down});
  }
  for (int turn = 0; turn < later; ++turn) {
    order.add({Backward, up});
    order.add_pair({Forward, up}, {Backward, down});
  }

  // The last backwards leave their W for the time in which the pipeline drains.
  std::deque<int> put_off;
  const auto add_split = [&](int piece) {
    order.add({BackwardInput, piece});
    put_off.push_back(piece);
  };
  for (int turn = 0; turn < 2 * (earlier + 1); ++turn) {
    const int piece = turn % 2 == 0 ? up : down;
    if (turn > earlier) {
      add_split(piece);
    } else {
      order.add({Backward, piece});
    }
  }
  for (int turn = 0; !put_off.empty(); ++turn, put_off.pop_front()) {
    order.add({BackwardWeight, put_off.front()});
    if (turn < later) add_split(down);
  }
}

}  // namespace

std::vector<int> looped_placement(int stages, int virtual_stages) {
  std::vector<int> stage_of_piece(stages * virtual_stages);
  for (int piece = 0; piece < std::ssize(stage_of_piece); ++piece) {
    stage_of_piece[piece] = piece % stages;
  }
  return stage_of_piece;
}

std::vector<int> v_placement(int stages, int virtual_stages) {
  std::vector<int> stage_of_piece = looped_placement(stages, virtual_stages);
  for (int piece = 0; piece < std::ssize(stage_of_piece); ++piece) {
    if (piece / stages % 2 == 1) stage_of_piece[piece] = stages - 1 - stage_of_piece[piece];
  }
  return stage_of_piece;
}

Schedule FixedSchedule::generate(int stages, int chunks, int virtual_stages) const {
  Schedule schedule{std::string(name), chunks, placement(stages, virtual_stages)};
  std::vector<std::vector<int>> pieces(stages);
  for (int piece = 0; piece < schedule.pieces(); ++piece) {
    pieces[schedule.stage_of_piece[piece]].push_back(piece);
  }
  for (int stage = 0; stage < stages; ++stage) {
    StageOrder stage_order(stage, stages, chunks, std::move(pieces[stage]));
    order(stage_order);
    stage_order.move_into(schedule);
  }
  return schedule;
}

std::span<const FixedSchedule> fixed_schedules() {
  static constexpr std::array<FixedSchedule, 7> schedules{{
      {.name = "gpipe", .order = order_gpipe, .any_virtual_stages = true},
      {.name = "1f1b", .order = order_1f1b},
      {.name = "interleaved",
       .order = order_interleaved,
       .default_virtual_stages = 2,
       .any_virtual_stages = true},
      {.name = "zb-h1", .order = order_zb_h1},
      {.name = "zb-h2", .order = order_zb_h2},
      {.name = "zbv", .order = order_zbv, .placement = v_placement, .default_virtual_stages = 2},
      {.name = "dualpipev",
       .order = order_dualpipev,
       .placement = v_placement,
       .default_virtual_stages = 2,
       .overlaps = true},
  }};
  return schedules;
}

}  // namespace actorpp
