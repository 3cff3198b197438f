// Adds a schedule and tests it, with neither LibTorch nor MPI: meson test -C build custom-schedule
#define DOCTEST_CONFIG_IMPLEMENT_WITH_MAIN
#include <doctest/doctest.h>

#include <algorithm>

#include "actorpp/schedule.hpp"
#include "actorpp/simulate.hpp"

using namespace actorpp;

// 1F1B with twice the warm-up. It holds more activations, and in return hides slow transfers.
Schedule eager_1f1b(const ScheduleRequest& request) {
  Schedule schedule{.chunks = request.chunks};
  for (int stage = 0; stage < request.stages; ++stage) {
    schedule.stage_of_piece.push_back(stage);
    std::vector<Action>& actions = schedule.actions.emplace_back();
    const int warm_up = 2 * (request.stages - 1 - stage);
    for (int turn = 0; turn < request.chunks + warm_up; ++turn) {
      if (turn < request.chunks) actions.push_back({ActionKind::Forward, stage, turn});
      if (turn >= warm_up) actions.push_back({ActionKind::Backward, stage, turn - warm_up});
    }
  }
  return schedule;
}

TEST_CASE("eager 1F1B trades memory for slow links") {
  add_schedule("eager-1f1b", eager_1f1b);
  const ScheduleRequest request{.stages = 4, .chunks = 16};
  const std::vector<PieceCost> costs(4, {.transfer = 1});
  const Timing eager = simulate(make_schedule("eager-1f1b", request), costs);  // verified as well
  const Timing plain = simulate(make_schedule("1f1b", request), costs);

  CHECK(eager.makespan < 0.8 * plain.makespan);
  CHECK(std::ranges::max(eager.peak_memory) == 7);
}
