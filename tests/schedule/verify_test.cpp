#include <doctest/doctest.h>

#include <algorithm>
#include <array>
#include <random>
#include <utility>

#include "actorpp/schedule.hpp"
#include "tests/support/scratch.hpp"

namespace actorpp {
namespace {

using doctest::Contains;
using enum ActionKind;

TEST_CASE("the verifier names the action that is wrong") {
  Schedule schedule = make_schedule("zb-h1", {.stages = 2, .chunks = 2});
  std::vector<Action>& last = schedule.actions[1];  // 1F0 1I0 1F1 1I1 1W0 1W1
  const char* expected = "";
  SUBCASE("missing") {
    last.erase(last.begin() + 4);
    expected = "schedule zb-h1: stage 1: 1W0 is missing";
  }
  SUBCASE("repeated") {
    last.push_back(last[2]);
    expected = "stage 1, action 7: 1F1 is repeated";
  }
  SUBCASE("both fused and split") {
    last[1].kind = Backward;
    expected = "1W0 is repeated: 1B0 already stands for 1I0 and 1W0";
  }
  SUBCASE("backward before forward") {
    std::swap(last[0], last[1]);
    expected = "action 1: 1I0 is misordered: 1F0 must come before it";
  }
  SUBCASE("weight gradients out of turn") {
    std::swap(last[4], last[5]);
    expected = "action 5: 1W1 is misordered: microbatch 0 must come first";
  }
  SUBCASE("on another stage") {
    last[0].piece = 0;
    expected = "0F0 belongs on stage 0";
  }
  SUBCASE("no such microbatch") {
    last[0].microbatch = -1;
    expected = "is outside pieces 0 to 1 and microbatches 0 to 1";
  }
  SUBCASE("no such stage") {
    schedule.stage_of_piece[1] = 2;
    expected = "piece 1 is placed on stage 2";
  }
  SUBCASE("an idle stage") {
    schedule.stage_of_piece[1] = 0;
    expected = "stage 1 has no piece";
  }
  CHECK_THROWS_WITH_AS(verify(schedule), Contains(expected), InputError);
}

TEST_CASE("a deadlock shows where each stage is stuck, and the cycle") {
  Schedule schedule = make_schedule("gpipe", {.stages = 3, .chunks = 2});
  std::swap(schedule.actions[1][1], schedule.actions[1][2]);
  CHECK(testing::refusal([&] { verify(schedule); }) ==
        "schedule gpipe: deadlock\n"
        "  stage 0, action 3: stuck at 0B0, waiting for 1B0 from stage 1\n"
        "  stage 1, action 2: stuck at 1B0, waiting for 2B0 from stage 2\n"
        "  stage 2, action 2: stuck at 2F1, waiting for 1F1 from stage 1\n"
        "The cycle: 1B0 needs 2B0, which comes after 2F1, which needs 1F1, which comes after 1B0. "
        "Reorder one of them.");
}

TEST_CASE("a stage that waits for itself is a deadlock") {
  const Schedule schedule{
      "self", 1, {0, 0}, {{{Forward, 1, 0}, {Forward, 0, 0}, {Backward, 1, 0}, {Backward, 0, 0}}}};
  CHECK_THROWS_WITH(verify(schedule), Contains("1F0 needs 0F0, which comes after 1F0"));
}

// The rules again, as slowly and plainly as they can be put.
bool can_run(Schedule schedule) {
  std::vector<Action> done;
  const auto ran = [&](ActionKind kind, int piece, int microbatch) {
    return std::ranges::count(done, Action{kind, piece, microbatch}) > 0;
  };
  const auto ready = [&](const Action& action) {
    const auto [kind, piece, microbatch] = action;
    if (kind == Forward) return piece == 0 || ran(Forward, piece - 1, microbatch);
    if (kind != BackwardInput && microbatch > 0 && !ran(kind, piece, microbatch - 1)) return false;
    if (kind == BackwardWeight) return ran(BackwardInput, piece, microbatch);
    return ran(Forward, piece, microbatch) &&
           (piece + 1 == schedule.pieces() || ran(kind, piece + 1, microbatch));
  };
  for (bool moved = true; std::exchange(moved, false);) {
    for (auto& actions : schedule.actions) {
      for (; !actions.empty() && ready(actions.front()); moved = true) {
        done.push_back(actions.front());
        actions.erase(actions.begin());
      }
    }
  }
  return std::ranges::all_of(schedule.actions, &std::vector<Action>::empty);
}

TEST_CASE("the verifier accepts exactly the shuffled orders that can run") {
  int accepted = 0;
  constexpr int seeds = 600;
  for (int seed = 0; seed < seeds; ++seed) {
    INFO("seed ", seed);
    std::mt19937 random(seed);
    const char* name = std::array{"1f1b", "interleaved", "zb-h1", "zbv"}[seed % 4];
    Schedule schedule = make_schedule(name, {.stages = 1 + seed / 4 % 3, .chunks = 3});
    for (int swap = 0; swap < 2; ++swap) {
      auto& actions = schedule.actions[random() % schedule.stages()];
      const size_t at = random() % (actions.size() - 1);
      std::swap(actions[at], actions[at + 1]);
    }
    const bool verified = testing::refusal([&] { verify(schedule); }).empty();
    CHECK(verified == can_run(schedule));
    accepted += verified ? 1 : 0;
  }
  CHECK(accepted > seeds / 10);
  CHECK(accepted < seeds * 9 / 10);
}

}  // namespace
}  // namespace actorpp
