#include "cost/memory.hpp"

#include <doctest/doctest.h>

#include "tests/plan/models.hpp"

namespace actorpp {
namespace {

using testing::Case;

std::vector<WorkerMemory> memory_of(const std::vector<std::string>& settings, int ranks = 1) {
  const Case given(settings);
  return MemoryModel(given.topology, given.model, false).stages(given.layout(ranks));
}

TEST_CASE("state is counted by optimizer, replicas and what is frozen") {
  const double bytes = 4.0 * Case({}).model.parameters();
  const WorkerMemory adam = memory_of({}, 2).front();
  CHECK(adam.weights == bytes);
  CHECK(adam.gradients == bytes);
  CHECK(adam.optimizer == 2 * bytes);
  CHECK(adam.checkpoint == 1.5 * bytes);

  const WorkerMemory plain = memory_of({"optimizer.name=sgd", "checkpoint.every=0"}).front();
  CHECK(plain.optimizer + plain.checkpoint == 0);

  const WorkerMemory lora = memory_of({"model.lora.rank=8"}).front();
  CHECK(lora.gradients == 4.0 * 8 * 2 * 8 * (256 + 256));
  CHECK(lora.weights == bytes + lora.gradients);
}

TEST_CASE("each ZeRO stage shards one more kind, and has a few blocks in transit") {
  const double bytes = 4.0 * Case({}).model.parameters();
  const double block = 4.0 * held_elements(Case({}).model, {1}).weights;
  const auto at = [](int zero, int ranks) {
    return memory_of({"parallel.zero=" + std::to_string(zero)}, ranks).front();
  };
  for (const int zero : {1, 2, 3}) {
    CAPTURE(zero);
    CHECK(at(zero, 4).optimizer == 2 * bytes / 4);
    CHECK(at(zero, 4).gradients == (zero >= 2 ? bytes / 4 + 2 * block : bytes + block));
    CHECK(at(zero, 4).weights == (zero == 3 ? bytes / 4 + 2 * block : bytes + block));
    CHECK(at(zero, 1).total() == at(0, 1).total());
  }
  const std::vector<std::string> over_context = {"parallel.zero=1", "parallel.sequence=2",
                                                 "parallel.sequence_mode=ring_attn"};
  CHECK(memory_of(over_context, 4).front().optimizer == 2 * bytes / 4);
}

TEST_CASE("tensor workers hold their own parts, which may be uneven") {
  const double whole = memory_of({}).front().weights;
  CHECK(memory_of({"parallel.tensor=4"}).front().weights ==
        doctest::Approx(whole / 4).epsilon(0.01));
  const Case given({"parallel.tensor=3"});  // of 4 heads
  const auto ranks = MemoryModel(given.topology, given.model, false).ranks(given.layout(3));
  CHECK(ranks[2] > ranks[0] + 8 * 16.0 * 4 * 256 * 64);
  CHECK(ranks[2] == process_bytes + memory_of({"parallel.tensor=3"}, 3).front().total());
}

TEST_CASE("every sequence mode about halves the activations of two workers") {
  const double whole = memory_of({}).front().activations;
  const auto fraction = [&](const std::string& axis, const std::string& mode) {
    return memory_of({"parallel." + axis + "=2", "parallel.sequence_mode=" + mode})
               .front()
               .activations /
           whole;
  };
  CHECK(fraction("tensor", "none") > 0.58);
  for (const double each :
       {fraction("tensor", "split_gather"), fraction("tensor", "ring"),
        fraction("sequence", "all_to_all"), fraction("sequence", "ring_attn")}) {
    CHECK(each == doctest::Approx(0.5).epsilon(0.02));
  }
}

TEST_CASE("what is offloaded leaves an accelerator, and stays in a CPU worker's process") {
  const Case given({"parallel.offload={optimizer=0.75}", "checkpoint.every=0"});
  const double bytes = 4.0 * given.model.parameters();
  const WorkerMemory gpu = MemoryModel(given.topology, given.model, true).stages(given.layout())[0];
  const WorkerMemory cpu =
      MemoryModel(given.topology, given.model, false).stages(given.layout())[0];
  CHECK(gpu.optimizer == 0.5 * bytes);
  CHECK(gpu.host >= 1.5 * bytes);
  CHECK(cpu.host == 0);
  CHECK(cpu.total() - cpu.activations == gpu.total() - gpu.activations + gpu.host);
}

TEST_CASE("a GPU keeps room for its context, and for communicators that do not grow with the job") {
  const Case given({});
  const MemoryModel gpu(given.topology, given.model, true);
  const double room = gpu.tensor_room({}, 1, 80e9);
  CHECK(room < 76e9);
  CHECK(room + gpu.overhead_bytes({}, 1, room) == doctest::Approx(80e9));
  const Layout sharded{.ranks = 1024, .replicas = 32, .tensor = 8, .zero = 1};
  CHECK(gpu.tensor_room({.ranks = 1024, .replicas = 2, .tensor = 2}, 4, 80e9) ==
        gpu.tensor_room(sharded, 4, 80e9));
  CHECK(gpu.tensor_room(sharded, 4, 80e9) < room);
  CHECK(gpu.tensor_room({.ranks = 1}, 4, 80e9) == room);
  const Case over_mpi({"parallel.transport=mpi"});
  CHECK(MemoryModel(over_mpi.topology, given.model, true).tensor_room(sharded, 4, 80e9) == room);
  CHECK(MemoryModel(given.topology, given.model, false).overhead_bytes({}, 1, 80e9) == 0);
}

TEST_CASE("a tied weight is held once a worker, with a gradient for each use") {
  const std::string tied = "model.config.tie_word_embeddings=true";
  const double table_bytes = 4.0 * 256 * 256;
  const WorkerMemory together = memory_of({tied}).front();
  CHECK(together.gradients == together.weights + table_bytes);
  const auto apart = memory_of({tied, "pipeline.stages=2"});
  CHECK(apart[0].weights + apart[1].weights == together.weights + table_bytes);
  CHECK(apart[0].checkpoint + apart[1].checkpoint == together.checkpoint);
}

TEST_CASE("activations follow the schedule and recomputing") {
  const auto first_stage = [](const std::string& setting) {
    return memory_of({"pipeline.stages=2", "pipeline.chunks=16", setting}).front().activations;
  };
  const LayerLoad block = Case({}).model.layers[1].load;
  const double working = block.queued_bytes / 2.0;
  CHECK(first_stage("pipeline.schedule=1f1b") == 2 * 4 * block.saved_bytes + working);
  CHECK(first_stage("pipeline.schedule=gpipe") == 16 * 4 * block.saved_bytes + working);
  CHECK(first_stage("pipeline.recompute=true") ==
        7 * block.output_bytes + block.saved_bytes + working);
}

TEST_CASE("no more is recomputed than memory demands") {
  const Case given({"pipeline.stages=2", "pipeline.schedule=gpipe", "pipeline.recompute=[2,0]",
                    "pipeline.layers=[5,3]"});
  const MemoryModel memory(given.topology, given.model, false);
  Layout layout = given.layout();
  const double limit = memory.stages(layout)[0].total();
  REQUIRE(memory.fit_recompute(layout, limit));
  CHECK(layout.recompute == std::vector{2, 0});
  REQUIRE(memory.fit_recompute(layout, limit - 1));
  CHECK(layout.recompute == std::vector{3, 0});
  CHECK_FALSE(memory.fit_recompute(layout, memory.stages(layout)[0].weights));
}

}  // namespace
}  // namespace actorpp
