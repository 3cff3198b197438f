#include "plan/search/default_layout.hpp"

#include <doctest/doctest.h>

#include <algorithm>

#include "cost/memory.hpp"
#include "tests/plan/models.hpp"

namespace actorpp::testing {
namespace {

constexpr int64_t ample_bytes = 64'000'000'000;

Case planned(Case given, int ranks, const NodeShare& share) {
  given.topology = with_default_layout(given.topology, given.model, ranks, share);
  return given;
}

double fullest_rank_bytes(const Case& given, int ranks) {
  return std::ranges::max(
      MemoryModel(given.topology, given.model, false).ranks(given.layout(ranks)));
}

TEST_CASE("any key of the two tables but the device states a layout, even at its default") {
  CHECK_FALSE(states_layout(Case({}).topology));
  CHECK_FALSE(states_layout(Case({"pipeline.device=cpu", "train.threads=2"}).topology));
  CHECK_FALSE(states_layout(Case({}, llama_topology + "[pipeline]\n[parallel]\n").topology));
  for (const char* key : {"pipeline.stages=1", "pipeline.chunks=auto", "parallel.zero=0",
                          "parallel.offload.optimizer=0.5", "pipeline.hardware=h100"}) {
    CAPTURE(key);
    CHECK(states_layout(Case({key}).topology));
  }
  Topology assigned = Case({}).topology;
  assigned.pipeline.stages = 2;
  CHECK(states_layout(assigned));
}

TEST_CASE("the default layout gives every core work, on any ranks") {
  for (const int ranks : {1, 2, 3}) {
    for (const int cores : {1, 2, 6, 7, 48}) {
      INFO(ranks, " ranks of ", cores, " cores");
      const Case chosen = planned(Case({}), ranks, {static_cast<double>(cores), ample_bytes});
      const int workers = chosen.layout(ranks).workers_per_rank();
      CHECK(workers * worker_threads(chosen.topology, workers, cores) == cores);
      CHECK(states_layout(chosen.topology));
    }
  }
}

TEST_CASE("cores become replicas where there are samples for them, and otherwise threads") {
  CHECK(planned(Case({}), 1, {4, ample_bytes}).layout().replicas > 1);
  CHECK(planned(Case({"train.batch_size=1"}), 1, {4, ample_bytes}).layout().workers() == 1);
  CHECK(planned(Case({"train.threads=1"}), 1, {4, ample_bytes}).layout().workers() == 1);
}

TEST_CASE("the default layout does not hold a large batch's activations at once") {
  const Layout layout = planned(Case({"train.batch_size=1024"}), 1, {2, ample_bytes}).layout();
  CHECK(1024 / layout.replicas / layout.schedule.chunks <= 32);
}

TEST_CASE("the default layout fits the memory that there is") {
  const Case wide({"model.config.hidden_size=2048", "model.config.intermediate_size=8192"});
  for (const int ranks : {1, 2}) {
    CAPTURE(ranks);
    const double roomy = fullest_rank_bytes(planned(wide, ranks, {4, ample_bytes}), ranks);
    const auto bytes = static_cast<int64_t>(0.95 * roomy);
    const Case tight = planned(wide, ranks, {4, bytes});
    CHECK(states_layout(tight.topology));
    CHECK(fullest_rank_bytes(tight, ranks) < bytes);
  }
}

TEST_CASE("the keys keep their own defaults if nothing fits, or if ranks share cores") {
  CHECK_FALSE(states_layout(planned(Case({}), 1, {2, 1'000'000}).topology));
  CHECK_FALSE(states_layout(planned(Case({}), 4, {0.5, ample_bytes}).topology));
}

}  // namespace
}  // namespace actorpp::testing
