#include "plan/resolve/resolve.hpp"

#include <doctest/doctest.h>
#include <malloc.h>

#include <numeric>

#include "program/groups.hpp"
#include "protocol/collective.hpp"
#include "tests/plan/models.hpp"
#include "tests/support/scratch.hpp"

namespace actorpp {
namespace {

using testing::Case;
using Settings = std::vector<std::string>;

void check_refused(const Settings& settings, const Settings& phrases, int ranks = 1,
                   const std::string& text = testing::llama_topology) {
  const Case given(settings, text);
  const std::string message = testing::refusal([&] { given.layout(ranks); });
  CAPTURE(message);
  for (const std::string& phrase : phrases) CHECK(message.find(phrase) != std::string::npos);
}

TEST_CASE("replicas are the fewest that the ranks can share") {
  const Case given({"pipeline.stages=4"});
  for (const auto& [ranks, replicas] : {std::pair{1, 1}, {2, 1}, {4, 1}, {8, 2}, {6, 3}, {3, 3}}) {
    CHECK(given.layout(ranks).replicas == replicas);
  }
}

TEST_CASE("ranks that do not fit are refused with the arithmetic") {
  check_refused({"pipeline.stages=4", "parallel.replicas=2"},
                {"4 stages x 2 replicas = 8 workers", "3 ranks", "1, 2, 4, 8", "replicas = 3"}, 3);
  check_refused({"pipeline.stages=4", "parallel.replicas=65536"}, {"the limit is 65536"});
}

TEST_CASE("chunks are four a stage, and at most one a sample") {
  CHECK(Case({"pipeline.stages=2"}).layout().schedule.chunks == 8);
  CHECK(Case({"pipeline.stages=4"}).layout(8).schedule.chunks == 8);
  CHECK(Case({"pipeline.stages=2", "train.batch_size=1"}).layout(8).schedule.chunks == 1);
}

TEST_CASE("the split by cost counts the head") {
  CHECK(Case({"pipeline.stages=4"}).layout().blocks == std::vector{2, 2, 2, 2});
  const Settings heavy_head = {"pipeline.stages=2", "model.config.vocab_size=14000"};
  CHECK(Case(heavy_head).layout().blocks == std::vector{6, 2});
}

TEST_CASE("each block is placed once, or the layout is refused") {
  for (const std::string schedule : {"1f1b", "interleaved", "zbv", "auto"}) {
    for (const std::string split : {"auto", "even"}) {
      for (const auto& [blocks, stages] :
           {std::pair{7, 2}, {5, 4}, {2, 8}, {2, 4}, {1, 2}, {3, 4}}) {
        const Settings settings = {"pipeline.schedule=" + schedule, "pipeline.layers=" + split,
                                   "pipeline.stages=" + std::to_string(stages),
                                   "model.config.num_hidden_layers=" + std::to_string(blocks)};
        const int pieces_a_stage = schedule == "interleaved" || schedule == "zbv" ? 2 : 1;
        if (stages * pieces_a_stage > blocks + 2) {
          check_refused(settings, {"too many", "at most " + std::to_string(blocks + 2)});
          continue;
        }
        const std::vector<int> placed = Case(settings).layout().blocks;
        CHECK(std::accumulate(placed.begin(), placed.end(), 0) == blocks);
        for (size_t piece = 1; piece + 1 < placed.size(); ++piece) CHECK(placed[piece] > 0);
      }
    }
  }
}

TEST_CASE("a list of layers is held against the model") {
  CHECK(Case({"pipeline.stages=3", "pipeline.layers=[0,8,0]"}).layout().blocks ==
        std::vector{0, 8, 0});
  check_refused({"pipeline.virtual_stages=2"}, {"pipeline.virtual_stages: ", "interleaved"});
  check_refused({"pipeline.stages=3", "pipeline.layers=[4,0,4]"}, {"piece 1", "[3, 3, 2]"});
  check_refused({"pipeline.stages=2", "pipeline.layers=[4,3]"}, {"7 blocks", "has 8", "[4, 4]"});
  check_refused({"pipeline.stages=2", "pipeline.layers=[4,4]", "pipeline.schedule=zbv"},
                {"2 numbers for 4 pieces", "[2, 2, 2, 2]"});
  check_refused({"pipeline.device_map=\"0:0-3,1:3-7\""},
                {"pipeline.device_map", "decoder", "\"0:0-6,1:6-12\""}, 1, testing::t5_topology);
}

TEST_CASE("recompute is counted by piece") {
  CHECK(Case({"pipeline.stages=2", "pipeline.recompute=true"}).layout().recompute ==
        std::vector{4, 4});
  const Layout partial = Case({"pipeline.stages=2", "pipeline.recompute=[0,6]"}).layout();
  CHECK(partial.blocks == std::vector{2, 6});
  CHECK(partial.recompute == std::vector{0, 6});
  check_refused({"pipeline.stages=2", "pipeline.recompute=[1]"}, {"1 number for 2 stages"});
  check_refused({"pipeline.stages=2", "pipeline.recompute=[5,5]"}, {"needs 10 blocks"});
  check_refused({"pipeline.stages=2", "pipeline.recompute=[5,0]", "pipeline.layers=even"},
                {"5 of its 4 blocks"});
}

TEST_CASE("each further replica takes the next devices") {
  const std::string map = "pipeline.device_map=\"1:0-3,0:3-8\"";
  CHECK(Case({map}).layout(4).devices.to_vector() == Settings(4, "cpu"));
  CHECK(Case({map, "pipeline.device=cuda"}).layout(4).devices.to_vector() ==
        Settings{"cuda:1", "cuda:3", "cuda:0", "cuda:2"});
  check_refused({"pipeline.stages=2", R"(pipeline.device_map=["cuda:0"])"}, {"= 2 workers"});
}

TEST_CASE("a worker's layout, groups and collectives hold nothing for each other worker") {
  const auto heap_bytes = [] { return mallinfo2().uordblks + mallinfo2().hblkhd; };
  const auto held_bytes = [&](int ranks) {
    const Case given({"pipeline.stages=4", "pipeline.chunks=4", "pipeline.device=cuda",
                      "train.batch_size=65536"});
    const size_t before = heap_bytes();
    const Placement placement(given.model, given.layout(ranks));
    const Sharding sharding(placement, ranks - 1);
    const int head = static_cast<int>(given.model.layers.size()) - 1;
    const GroupSpec replicas = mesh_group(placement.layout(), ranks - 1, GroupKind::DataParallel);
    const GroupSpec contributors = gradient_group(placement, sharding, GroupKind::Contributors,
                                                  given.model.layers[head].buckets.back(), head);
    const auto shards = protocol::split_rows(1 << 20, replicas.size());
    const auto held = static_cast<int64_t>(heap_bytes() - before);
    CHECK(contributors.workers.back() == ranks - 1);
    CHECK(shards.back().first + shards.back().count == 1 << 20);
    return held;
  };
  // One byte for each worker would be four times this margin, which is for malloc's own caches.
  CHECK(held_bytes(65536) < held_bytes(64) + 16384);
}

TEST_CASE("an absurd step is refused with the limit") {
  check_refused(
      {"pipeline.stages=512", "pipeline.chunks=65536", "model.config.num_hidden_layers=512"},
      {"pipeline.chunks", "16777216", "at most 32768"});
}

TEST_CASE("auto takes more pieces only where they repay their actions and messages") {
  Settings settings = {"pipeline.stages=2", "pipeline.schedule=auto", "pipeline.chunks=16",
                       "model.config.vocab_size=4096"};
  CHECK(Case(settings).layout().schedule.pieces() == 4);
  settings.insert(settings.end(), {"model.config.vocab_size=512", "model.config.hidden_size=64",
                                   "model.config.intermediate_size=176", "data.seq_len=32"});
  CHECK(Case(settings).layout().schedule.pieces() == 2);
}

TEST_CASE("a schedule file gives the chunks and the placement") {
  const testing::Scratch scratch;
  const auto file = scratch.write("mine.csv", "0F0,0F1,0B0,0B1\n1F0,1B0,1F1,1B1\n");
  const std::string schedule = "pipeline.schedule=\"" + file.string() + "\"";
  CHECK(Case({schedule, "pipeline.stages=2"}).layout().schedule.chunks == 2);
  check_refused({schedule, "pipeline.stages=2", "pipeline.chunks=4"}, {"set chunks = 2"});
  check_refused({schedule}, {"set stages = 2"});
}

TEST_CASE("the resolved topology resolves to the same layout") {
  for (const std::string& text : {testing::llama_topology, testing::t5_topology}) {
    for (const std::string& schedule : schedule_names()) {
      CAPTURE(schedule);
      const Case given({"pipeline.stages=2", "pipeline.schedule=" + schedule,
                        "pipeline.recompute=true", "model.config.vocab_size=4000"},
                       text);
      const Layout first = given.layout(4);
      const Case resolved({}, with_layout(given.topology, first).to_toml());
      const Layout second = resolved.layout(4);
      CHECK(second.blocks == first.blocks);
      CHECK(second.recompute == first.recompute);
      CHECK(second.schedule.stage_of_piece == first.schedule.stage_of_piece);
      CHECK(second.schedule.actions == first.schedule.actions);
      CHECK(resolved.topology.supervisor.rebalance == true);
      if (schedule == "auto") break;  // the rest were added by other tests
    }
  }
}

TEST_CASE("the description gives the mode and each rank's share") {
  const Case given({"pipeline.stages=2"});
  const std::string text = describe_layout(given.topology, given.model, given.layout(4));
  CHECK(text.find("PP+DP, 2 stages x 2 replicas = 4 workers on 4 ranks") != std::string::npos);
  CHECK(text.find("embedding, blocks 0-3") != std::string::npos);
  CHECK(text.find("blocks 4-7, head") != std::string::npos);
}

}  // namespace
}  // namespace actorpp
