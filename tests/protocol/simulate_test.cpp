#include "sim/simulate.hpp"

#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>

#include "actorpp/error.hpp"
#include "schedule/timing.hpp"
#include "sim/timeline.hpp"
#include "tests/protocol/toy_model.hpp"
#include "tests/schedule/oracle.hpp"

namespace actorpp::testing {
namespace {

Timing simulated(const std::string& name, const ScheduleRequest& request) {
  const Schedule schedule = make_schedule(name, request);
  return simulate(schedule, equal_piece_costs(schedule.stage_of_piece, request.whole_share));
}

TEST_CASE("the state machines give the paper's bubble rates") {
  for (const OracleRow& row : oracle) {
    ScheduleRequest request{.stages = oracle_stages, .chunks = row.chunks, .whole_share = row.cost};
    CHECK(row.rate(simulated("1f1b", request).makespan) == row.one_f_one_b);
    CHECK(row.rate(simulated("zb-h1", request).makespan) == row.zb_h1);
    CHECK(row.rate(simulated("zb-h2", request).span) == row.zb_h2);
    CHECK(row.rate(simulated("zbv", request).makespan) == row.zbv);
    request.virtual_stages = 3;
    if (&row == oracle.data())
      CHECK(row.rate(simulated("interleaved", request).makespan) == 0.1090);
  }
}

TEST_CASE("without a barrier and with 2p in flight, auto reaches the paper's searched rates") {
  for (const OracleRow& row : oracle) {
    const Schedule schedule = make_schedule("auto", {.stages = oracle_stages,
                                                     .chunks = row.chunks,
                                                     .memory_limit = 2 * oracle_stages,
                                                     .whole_share = row.cost,
                                                     .barrier = false});
    const Timing timing =
        simulate_without_barrier(schedule, equal_piece_costs(schedule.stage_of_piece, row.cost));
    CHECK(row.rate(timing.period.value()) <= row.zb_2p);
    CHECK(std::ranges::max(timing.peak_memory) <= 2 * oracle_stages);
  }
}

TEST_CASE("dualpipev has the bubble that DeepSeek publishes") {
  for (const int stages : {2, 3, 4, 8}) {
    // Half of a forward and half of a B wait for the experts, unless the two overlap.
    for (const double exchange : {0.0, 0.5}) {
      const Schedule schedule =
          make_schedule("dualpipev", {.stages = stages, .chunks = 5 * stages});
      const std::vector<PieceCost> costs(
          2 * stages, {.forward_exchange = exchange, .backward_exchange = exchange});
      const Timing timing = simulate(schedule, costs);
      const double pair = 3 - 2 * exchange;
      // (PP / 2 - 1)(F&B + B - 3W), where B is a whole backward.
      CHECK(timing.makespan - std::ranges::min(timing.busy) ==
            doctest::Approx((stages - 1) * (pair + 2 - 3)));
    }
  }
}

TEST_CASE("the state machines give the known makespans of 4 stages and 8 chunks") {
  const ScheduleRequest request{.stages = 4, .chunks = 8};
  CHECK(simulated("1f1b", request).makespan == 33);
  CHECK(simulated("1f1b", request).bubble == doctest::Approx(9.0 / 33));
  CHECK(simulated("1f1b", request).peak_memory == std::vector<double>{4, 3, 2, 1});
  CHECK(simulated("interleaved", request).makespan == 28.5);
  CHECK(simulated("zb-h1", request).makespan == 27);
  CHECK(simulated("zb-h2", request).makespan == 27);
  CHECK(simulated("zb-h2", request).span == 24);
  CHECK(simulated("zbv", request).makespan == 25.5);
  CHECK(simulated("zbv", request).span == 24);
}

TEST_CASE("the state machines and the plain timing rule agree on any costs") {
  for (int seed = 0; seed < 200; ++seed) {
    INFO("seed ", seed);
    Dice dice(seed);
    const Schedule schedule = random_layout(dice, random_model(dice), 1 + seed % 6, 1).schedule;
    const auto time = [&] { return dice.roll(0, 16) / 4.0; };
    std::vector<PieceCost> costs(schedule.pieces());
    for (PieceCost& cost : costs) cost = {time(), time(), time(), time(), time()};
    const Timing by_machines = simulate(schedule, costs);
    const Timing by_rule = time_schedule(schedule, costs);
    CHECK(by_machines.makespan == by_rule.makespan);
    CHECK(by_machines.span == by_rule.span);
    CHECK(by_machines.peak_memory == by_rule.peak_memory);
  }
}

TEST_CASE("a step adds the update, and the reduction that compute does not hide") {
  ModelSpec model;
  model.layers = {
      {.kind = LayerKind::Embedding, .buckets = {0}}, {.buckets = {1}}, {.kind = LayerKind::Head}};
  model.buckets = {{.layers = {0}, .elements = 2}, {.layers = {1}, .elements = 2}};
  const Layout layout{
      .ranks = 2, .replicas = 2, .schedule = make_schedule("1f1b", {.chunks = 2}), .blocks = {1}};
  // Compute takes 2 x 9. Each bucket takes in two shards of one element: 2 x 1.
  StepCosts costs{.pieces = {{3, 3, 3}},
                  .layer_shares = {1, 1, 0},
                  .link_seconds_per_element = 1,
                  .update_seconds = {5}};
  CHECK(simulate_step(model, layout, costs).seconds == 18 + 4 + 5);
  costs.reduction_overlaps = true;
  CHECK(simulate_step(model, layout, costs).seconds == 18 + 2 + 5);
  CHECK(simulate_step(model, layout, costs).pipeline.makespan == 18);
}

TEST_CASE("simulate refuses a broken schedule, and costs that do not fit it") {
  Schedule schedule = make_schedule("1f1b", {.stages = 2});
  CHECK_THROWS_AS(simulate(schedule, {{}}), InputError);
  CHECK_THROWS_AS(simulate(schedule, {{}, {.forward = std::nan("")}}), InputError);
  schedule.actions[0].pop_back();
  CHECK_THROWS_AS(simulate(schedule, {{}, {}}), InputError);
}

TEST_CASE("a timeline numbers its actions where there is room") {
  const auto spans = simulated("1f1b", {.stages = 2, .chunks = 2}).spans;
  CHECK(draw_timeline(spans) ==
        "stage 0 F0F1....B0--..B1--\n"
        "stage 1 ..F0B0--F1B1--....\n"
        "F forward, B backward, . idle\n");
  CHECK(draw_timeline(spans, 20).starts_with("stage 0 FF..BB.BB\nstage 1 .FBBFBB..\n"));
  CHECK(draw_timeline(simulated("zbv", {}).spans).starts_with("stage 0 F0f0b0w0B0W0\n"));
}

TEST_CASE("a timeline of any size fits the terminal") {
  const std::string text =
      draw_timeline(simulated("gpipe", {.stages = 200, .chunks = 9}).spans, 80);
  CHECK(text.find('\n') == 80);
  CHECK(std::ranges::count(text, '\n') == 65);
  CHECK(text.find("stage 199 ") != std::string::npos);
  CHECK(draw_timeline(simulated("gpipe", {.whole_share = {0, 0, 0}}).spans).starts_with("stage 0"));
}

}  // namespace
}  // namespace actorpp::testing
