#include <cmath>

#include "tests/report/staged_run.hpp"
#include "tests/support/tensor_test.hpp"

namespace actorpp {
namespace {

using testing::contains;
using testing::StagedRun;

TEST_CASE_FIXTURE(StagedRun, "each event is in metrics.jsonl as soon as it is recorded") {
  RunReport report = start();
  report.record(StartEvent{2, {101, 102}, 2, 1, {3, 1}});
  report.record(ResumeEvent{1});
  report.record(StepEvent{2, 0.1 + 0.2, 2.5, 3e-4, 120, 128, 0.5});
  report.record(StepEvent{3, NAN, INFINITY, 3e-4, 0, 128, 0.5, true});
  report.record(EvalEvent{3, 2.5, 12.25, 0.25, 9000});
  report.record(RebalanceEvent{3, {3, 1}, {2, 2}, 0.02});
  report.record(CheckpointEvent{3, 0.01});
  CHECK(
      file("metrics.jsonl") ==
      R"({"event":"start","ranks":2,"pids":[101,102],"stages":2,"replicas":1,"layers":[3,1],"tensor":1,"sequence":1,"expert":1}
{"event":"resume","step":1}
{"event":"step","step":2,"loss":0.30000000000000004,"grad_norm":2.5,"lr":0.0003,"tokens":120,"seconds":0.5,"input_tokens":128}
{"event":"step","step":3,"loss":null,"grad_norm":null,"lr":0.0003,"tokens":0,"seconds":0.5,"input_tokens":128,"skipped":true}
{"event":"eval","step":3,"loss":2.5,"perplexity":12.25,"accuracy":0.25,"tokens":9000}
{"event":"rebalance","step":3,"from":[3,1],"to":[2,2],"seconds":0.02}
{"event":"checkpoint","step":3,"seconds":0.01}
)");
  CHECK(contains(console.str(), "step 3: skipped, as it scores no token"));
}

TEST_CASE_FIXTURE(StagedRun, "a line that a crash cut off does not spoil the next") {
  scratch.write("run/metrics.jsonl", "{\"event\":\"resume\",\"step\":1}\n{\"event\":\"st");
  start().record(ResumeEvent{2});
  REQUIRE(metrics().size() == 2);
  CHECK(metrics()[1]["step"] == 2);
}

TEST_CASE_FIXTURE(StagedRun, "the closing figures leave out the first steps") {
  RunReport report = start();
  for (const StepEvent& event : {step(1, 50), step(2, 1), step(3, 3)}) report.record(event);
  report.record(EndEvent{3, false, {1'000'000, 2'000'000}});

  const nlohmann::json end = metrics().back();
  CHECK(end["tokens_per_second"] == 60);
  CHECK(end["input_tokens_per_second"] == 64);
  double sample_flops = 0;
  for (const LayerSpec& layer : model.layers) {
    sample_flops += layer.load.forward_flops + layer.load.backward_input_flops +
                    layer.load.backward_weight_flops;
  }
  CHECK(end["tflops"].get<double>() * 1e12 == doctest::Approx(sample_flops * 16 / 4));
  CHECK(end["peak_memory_bytes"] == nlohmann::json{1'000'000, 2'000'000});
  CHECK(end["by_stage"][0]["compute_seconds"].get<double>() == doctest::Approx(0.6));
  CHECK(end["by_stage"][1]["wait_seconds"].get<double>() == doctest::Approx(2 - 0.2 - 0.1 - 0.02));
  CHECK(contains(console.str(), "Steps 2 to 3: 64.0 tokens/s"));
  CHECK(contains(console.str(), "lr 3.0e-04  64.0 tokens/s"));
  CHECK(contains(console.str(), "600 ms"));
  CHECK(contains(console.str(), "2.00 MB"));
  CHECK_FALSE(std::filesystem::exists(topology.output.dir / "trace.json"));
}

TEST_CASE_FIXTURE(StagedRun, "a run with no timed step ends with undefined figures") {
  RunReport report = start();
  report.record(step(1));
  report.record(EndEvent{1, true, {1, 2}});
  CHECK(metrics().back()["tokens_per_second"].is_null());
  CHECK(metrics().back()["interrupted"] == true);
  CHECK(contains(file("report.html"), "Stopped by a signal after step 1"));
}

TEST_CASE_FIXTURE(StagedRun, "loads are those of the last split, without evaluations") {
  RunReport report = start();
  report.record(step(1));
  report.record(step(2));
  report.record(RebalanceEvent{2, {3, 1}, {2, 2}, 0.01});
  report.record(step(3, 1, {2, 2}));
  report.record(EvalEvent{3, 1, 1, 1, 1});
  report.record(step(4, 10, {2, 2}));
  report.record(EndEvent{4, false, {1, 2}});
  CHECK(metrics().back()["by_stage"][0]["compute_seconds"].get<double>() == doctest::Approx(0.2));
  CHECK(metrics().back()["tokens_per_second"] == 30);
  CHECK(contains(file("report.html"), "After step 2, layers went from [3, 1] to [2, 2]"));
}

TEST_CASE_FIXTURE(StagedRun, "progress is one line on a terminal, and a few in a log") {
  topology.train.steps = 1000;
  bool terminal = false;
  SUBCASE("log") {}
  SUBCASE("terminal") { terminal = true; }
  {
    RunReport report = start(terminal);
    for (int number = 1; number <= 1000; ++number) report.record(step(number, 0.0041));
  }
  const std::string shown = console.str();
  CHECK(contains(shown, "step    1/1000  loss 5.0000"));
  CHECK(contains(shown, "step 1000/1000  loss 0.0050"));
  CHECK(std::ranges::count(shown, '\n') == (terminal ? 1 : 6));
  CHECK(contains(shown, "\r") == terminal);
}

TEST_CASE_FIXTURE(StagedRun, "metrics that cannot be written stop the run") {
  std::filesystem::create_directories(topology.output.dir);
  std::filesystem::create_symlink("/dev/full", topology.output.dir / "metrics.jsonl");
  CHECK_THROWS_AS(start().record(step(1)), RunError);
}

}  // namespace
}  // namespace actorpp
