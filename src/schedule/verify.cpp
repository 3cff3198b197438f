#include "schedule/verify.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "actorpp/error.hpp"
#include "actorpp/topology.hpp"
#include "schedule/timing.hpp"

namespace actorpp {
namespace {

constexpr int most_stages_shown = 64;

class Verifier {
 public:
  Verifier(const Schedule& schedule, const std::string& origin, const LocateAction& locate)
      : schedule_(schedule),
        origin_(origin),
        locate_(locate),
        progress_(static_cast<size_t>(schedule.pieces()) * schedule.chunks, Progress::None),
        weight_gradients_(schedule.pieces()) {}

  void run() {
    for (int stage = 0; stage < schedule_.stages(); ++stage) {
      for (size_t index = 0; index < schedule_.actions[stage].size(); ++index) {
        check_action(stage, index);
      }
    }
    check_nothing_missing();
    // Only now, since a missing action also puts those after it out of turn.
    if (!out_of_turn_.empty()) refuse(out_of_turn_);
    check_pairs();
    check_no_deadlock();
  }

 private:
  enum class Progress : uint8_t { None, Forward, InputGradient, Split, Fused };

  [[noreturn]] void refuse(const std::string& problem) const {
    throw InputError(fmt::format("{}: {}", origin_, problem));
  }

  Progress& progress(int piece, int microbatch) {
    return progress_[static_cast<size_t>(piece) * schedule_.chunks + microbatch];
  }

  void check_action(int stage, size_t index) {
    using enum ActionKind;
    const Action& action = schedule_.actions[stage][index];
    const auto at_action = [&](const std::string& problem) {
      return fmt::format("{}: {} {}", locate_(stage, index), to_string(action), problem);
    };
    const auto sibling = [&](ActionKind kind) {
      return to_string({kind, action.piece, action.microbatch});
    };
    if (action.piece < 0 || action.piece >= schedule_.pieces() || action.microbatch < 0 ||
        action.microbatch >= schedule_.chunks) {
      refuse(at_action(fmt::format("is outside pieces 0 to {} and microbatches 0 to {}",
                                   schedule_.pieces() - 1, schedule_.chunks - 1)));
    }
    if (const int owner = schedule_.stage_of_piece[action.piece]; owner != stage) {
      refuse(at_action(fmt::format("belongs on stage {}, with the rest of its piece", owner)));
    }

    Progress& state = progress(action.piece, action.microbatch);
    const Progress needed = action.kind == Forward          ? Progress::None
                            : action.kind == BackwardWeight ? Progress::InputGradient
                                                            : Progress::Forward;
    if (state < needed) {
      refuse(at_action(fmt::format("is misordered: {} must come before it",
                                   sibling(state == Progress::None ? Forward : BackwardInput))));
    }
    if (state > needed) {
      const bool mixed =
          action.kind != Forward && (action.kind == Backward) != (state == Progress::Fused);
      refuse(at_action(mixed ? fmt::format("is repeated: {} already stands for {} and {} together",
                                           sibling(Backward), sibling(BackwardInput),
                                           sibling(BackwardWeight))
                             : "is repeated; each action runs once"));
    }
    state = action.kind == Backward ? Progress::Fused
                                    : static_cast<Progress>(static_cast<int>(state) + 1);

    if (state < Progress::Split) return;
    const int turn = weight_gradients_[action.piece]++;
    if (action.microbatch != turn && out_of_turn_.empty()) {
      out_of_turn_ = at_action(
          fmt::format("is misordered: microbatch {} must come first. A piece adds up its weight "
                      "gradients in microbatch order, so that no schedule changes the result",
                      turn));
    }
  }

  void check_nothing_missing() {
    for (int piece = 0; piece < schedule_.pieces(); ++piece) {
      for (int microbatch = 0; microbatch < schedule_.chunks; ++microbatch) {
        const Progress state = progress(piece, microbatch);
        if (state >= Progress::Split) continue;
        const auto name = [&](ActionKind kind) { return to_string({kind, piece, microbatch}); };
        const std::string missing =
            state == Progress::None ? name(ActionKind::Forward)
            : state == Progress::InputGradient
                ? name(ActionKind::BackwardWeight)
                : fmt::format("{} (or {} and {})", name(ActionKind::Backward),
                              name(ActionKind::BackwardInput), name(ActionKind::BackwardWeight));
        const int stage = schedule_.stage_of_piece[piece];
        refuse(fmt::format("{}: {} is missing", locate_(stage, schedule_.actions[stage].size()),
                           missing));
      }
    }
  }

  void check_pairs() const {
    const auto& pairs = schedule_.overlapped;
    if (!pairs.empty() && std::ssize(pairs) != schedule_.stages()) {
      refuse(
          fmt::format("overlapped has {} lists; give one for each stage, or none", pairs.size()));
    }
    for (int stage = 0; stage < std::ssize(pairs); ++stage) {
      const std::vector<Action>& actions = schedule_.actions[stage];
      for (int before = -1; const int index : pairs[stage]) {
        if (index > std::exchange(before, index) && index < std::ssize(actions) - 1 &&
            actions[index].kind == ActionKind::Forward &&
            gives_input_gradient(actions[index + 1]) &&
            actions[index].piece != actions[index + 1].piece) {
          continue;
        }
        refuse(
            fmt::format("stage {}: overlapped has {}; list in ascending order the indices of "
                        "forwards that another piece's backward follows",
                        stage, index));
      }
    }
  }

  static bool gives_input_gradient(const Action& action) {
    return action.kind == ActionKind::Backward || action.kind == ActionKind::BackwardInput;
  }

  Action awaited_by(const Action& action) {
    const int piece = input_piece(action, schedule_.pieces());
    if (action.kind == ActionKind::Forward) return {action.kind, piece, action.microbatch};
    const bool fused = progress(piece, action.microbatch) == Progress::Fused;
    return {fused ? ActionKind::Backward : ActionKind::BackwardInput, piece, action.microbatch};
  }

  void check_no_deadlock() {
    const std::vector<size_t> done = runnable_actions(schedule_);
    const auto next_action = [&](int stage) { return schedule_.actions[stage][done[stage]]; };
    const auto awaited_stage = [&](int stage) {
      return schedule_.stage_of_piece[awaited_by(next_action(stage)).piece];
    };

    std::string message = "deadlock";
    int stuck = 0;
    int on_cycle = 0;
    for (int stage = 0; stage < schedule_.stages(); ++stage) {
      if (done[stage] == schedule_.actions[stage].size()) continue;
      if (stuck == 0) on_cycle = stage;
      if (++stuck > most_stages_shown) continue;
      message += fmt::format("\n  {}: stuck at {}, waiting for {} from stage {}",
                             locate_(stage, done[stage]), to_string(next_action(stage)),
                             to_string(awaited_by(next_action(stage))), awaited_stage(stage));
    }
    if (stuck == 0) return;
    if (stuck > most_stages_shown) {
      message += fmt::format("\n  and {} more stages", stuck - most_stages_shown);
    }

    // A stuck stage waits for a stuck stage, so following the waits must come round.
    for (std::vector<bool> seen(schedule_.stages()); !seen[on_cycle];) {
      seen[on_cycle] = true;
      on_cycle = awaited_stage(on_cycle);
    }
    message += "\nThe cycle: " + to_string(next_action(on_cycle));
    int stage = on_cycle;
    for (int shown = 0; shown == 0 || stage != on_cycle; ++shown) {
      if (shown == most_stages_shown) {
        message += " and so on";
        break;
      }
      const Action awaited = awaited_by(next_action(stage));
      stage = awaited_stage(stage);
      message += fmt::format("{} needs {}", shown == 0 ? "" : ", which", to_string(awaited));
      if (awaited != next_action(stage)) {
        message += ", which comes after " + to_string(next_action(stage));
      }
    }
    refuse(message + ". Reorder one of them.");
  }

  const Schedule& schedule_;
  const std::string& origin_;
  const LocateAction& locate_;
  std::vector<Progress> progress_;     // by piece and microbatch
  std::vector<int> weight_gradients_;  // by piece: how many so far
  std::string out_of_turn_;
};

}  // namespace

void check_schedule_size(const std::string& origin, int64_t stages, int64_t pieces,
                         int64_t chunks) {
  const auto require = [&](const char* what, int64_t given, int64_t least, int64_t most) {
    if (given >= least && given <= most) return;
    throw InputError(
        fmt::format("{}: {} is {}; it must be from {} to {}", origin, what, given, least, most));
  };
  require("the number of stages", stages, 1, max_stages);
  require("the number of chunks", chunks, 1, max_chunks);
  require("the number of pieces (stages x virtual_stages)", pieces, stages, max_schedule_forwards);
  require("stages x virtual_stages x chunks", pieces * chunks, 1, max_schedule_forwards);
}

void check_placement(const std::string& origin, const std::vector<int>& stage_of_piece,
                     int stages) {
  std::vector<bool> has_piece(stages);
  for (size_t piece = 0; piece < stage_of_piece.size(); ++piece) {
    const int stage = stage_of_piece[piece];
    if (stage < 0 || stage >= stages) {
      throw InputError(fmt::format("{}: piece {} is placed on stage {}, but the stages are 0 to {}",
                                   origin, piece, stage, stages - 1));
    }
    has_piece[stage] = true;
  }
  const auto idle = std::find(has_piece.begin(), has_piece.end(), false);
  if (idle == has_piece.end()) return;
  throw InputError(fmt::format("{}: stage {} has no piece; give each stage one", origin,
                               idle - has_piece.begin()));
}

void verify(const Schedule& schedule, const std::string& origin, const LocateAction& locate) {
  check_schedule_size(origin, schedule.stages(), schedule.pieces(), schedule.chunks);
  check_placement(origin, schedule.stage_of_piece, schedule.stages());
  Verifier(schedule, origin, locate).run();
}

void verify(const Schedule& schedule) {
  verify(schedule, schedule.name.empty() ? "schedule" : "schedule " + schedule.name,
         [&](int stage, size_t index) {
           if (index == schedule.actions[stage].size()) return fmt::format("stage {}", stage);
           return fmt::format("stage {}, action {}", stage, index + 1);
         });
}

}  // namespace actorpp
