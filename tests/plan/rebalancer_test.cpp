#include "plan/rebalance/rebalancer.hpp"

#include <doctest/doctest.h>

#include "cost/measured_costs.hpp"
#include "cost/memory.hpp"
#include "tests/plan/machine.hpp"

namespace actorpp {
namespace {

using testing::Case;

constexpr int64_t plenty = int64_t{1} << 50;

struct Run {
  Run(const Case& given, double noise, unsigned seed = 0, int64_t rank_bytes = plenty,
      int ranks = 2)
      : layout(given.layout(ranks)),
        machine(given, layout, noise, seed),
        policy(measured_rebalancer(given.topology, given.model, rank_bytes)) {}

  /// Returns the number of moves.
  int train(int steps, int64_t steps_left = 10'000) {
    int moves = 0;
    for (int step = 0; step < steps; ++step) {
      if (auto next = policy(layout, machine.step(layout), steps_left)) {
        REQUIRE(next->schedule.actions == layout.schedule.actions);
        layout = std::move(*next);
        ++moves;
      }
    }
    return moves;
  }

  Layout layout;
  testing::Machine machine;
  RebalancePolicy policy;
};

const std::string two_stages = "pipeline.stages=2";
const std::string many_chunks = "pipeline.chunks=16";

TEST_CASE("a bad split is mended in a few steps, and again when a worker slows down") {
  const Case given({two_stages, many_chunks, "pipeline.layers=[7,1]"});
  for (unsigned seed = 0; seed < 20; ++seed) {
    CAPTURE(seed);
    Run run(given, 0.04, seed);
    CHECK(run.train(6) == 1);
    CHECK(run.layout.blocks == std::vector{4, 4});
    CHECK(run.train(20) == 0);
    run.machine.slow(0, 2);
    run.train(10);
    Layout fixed = run.layout;
    for (int first = 0; first <= 8; ++first) {
      fixed.blocks = {first, 8 - first};
      CHECK(run.machine.seconds(run.layout) < 1.05 * run.machine.seconds(fixed));
    }
    CHECK(run.train(50) <= 1);
  }
}

TEST_CASE("a heavy head is told from a slow worker") {
  const Case given({two_stages, many_chunks, "pipeline.layers=[4,4]"});
  Run run(given, 0);
  run.machine.layer(9) = run.machine.layer(1);
  run.machine.layer(9).forward += 5 * run.machine.layer(1).compute();
  CHECK(run.train(10) == 1);
  CHECK(run.layout.blocks == std::vector{7, 1});
}

TEST_CASE("a layer whose experts are unevenly loaded is told from a slow worker") {
  const Case given({two_stages, many_chunks, "pipeline.layers=[4,4]", "parallel.expert=4",
                    "model.config.model_type=mixtral", "model.config.num_local_experts=4",
                    "model.config.num_key_value_heads=4"});
  const auto costs_with = [&](const std::vector<int64_t>& tokens) {
    Run run(given, 0, 0, plenty, 8);
    // One worker gets every token in two blocks.
    const LayerLoad& load = given.model.layers[1].load;
    for (const int layer : {7, 8}) {
      for (const auto part :
           {&LayerCost::forward, &LayerCost::backward_input, &LayerCost::backward_weight}) {
        run.machine.layer(layer).*part *= 1 + 3 * load.expert_flops / load.forward_flops;
      }
    }
    StepEvent step = run.machine.step(run.layout);
    const Costs prior = estimate_costs(given.topology, given.model, {.flops_per_second = 25e9}, 1);
    step.expert_load = {{7, tokens}, {8, tokens}};
    return measured_costs(given.model, run.layout, step.workers, prior, step.expert_load);
  };
  const Costs counted = costs_with({64, 0, 0, 0});
  CHECK(counted.slowdown[1] == doctest::Approx(counted.slowdown[0]));
  CHECK(counted.layers[7].compute() > 2 * counted.layers[6].compute());
  const Costs even = costs_with({16, 16, 16, 16});
  CHECK(even.slowdown[1] > 1.5 * even.slowdown[0]);
}

TEST_CASE("one slow replica slows its stage") {
  const Case given({two_stages, "pipeline.layers=[4,4]"});
  Run run(given, 0, 0, plenty, 4);
  run.machine.slow(run.layout.worker(1, 1), 3);
  CHECK(run.train(10) == 1);
  CHECK(run.layout.blocks == std::vector{6, 2});
}

TEST_CASE("every schedule and family is rebalanced, with its recomputing") {
  for (const std::string& text : {testing::llama_topology, testing::t5_topology}) {
    for (const std::string schedule : {"gpipe", "zb-h1", "interleaved", "zbv"}) {
      CAPTURE(schedule);
      const Case given({two_stages, "pipeline.recompute=true", "pipeline.schedule=" + schedule},
                       text);
      Run run(given, 0.02);
      run.machine.slow(1, 3);
      const double before = run.machine.seconds(run.layout);
      CHECK(run.train(8) >= 1);
      CHECK(run.machine.seconds(run.layout) < 0.75 * before);
      CHECK(run.layout.recompute == run.layout.blocks);
    }
  }
}

TEST_CASE("noise alone moves nothing") {
  const Case given({two_stages, "model.config.num_hidden_layers=24"});
  for (unsigned seed = 0; seed < 8; ++seed) {
    CAPTURE(seed);
    CHECK(Run(given, seed % 2 == 0 ? 0.05 : 0.2, seed).train(120) == 0);
  }
}

TEST_CASE("swings die out when the slow worker keeps changing") {
  const Case given({two_stages, many_chunks});
  Run run(given, 0.02);
  int late_moves = 0;
  for (int period = 0; period < 40; ++period) {
    run.machine.slow(period % 2, 2);
    run.machine.slow(1 - period % 2, 1);
    const int moves = run.train(5);
    if (period >= 10) late_moves += moves;
  }
  CHECK(late_moves == 0);
}

TEST_CASE("a move must be repaid, and fit in memory") {
  const Case given({two_stages, many_chunks, "pipeline.layers=[7,1]"});
  CHECK(Run(given, 0).train(10, 0) == 0);

  const Case slight({two_stages, many_chunks, "pipeline.layers=[4,4]"});
  const MemoryModel memory(slight.topology, slight.model, false);
  Layout allowed = slight.layout(2);
  allowed.blocks = {5, 3};
  Run run(slight, 0, 0, static_cast<int64_t>(memory.ranks(allowed)[0]) + 1'000'000);
  run.machine.slow(1, 10);
  run.train(10);
  CHECK(run.layout.blocks == std::vector{5, 3});
}

}  // namespace
}  // namespace actorpp
