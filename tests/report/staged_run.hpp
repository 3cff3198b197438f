#pragma once

#include <fstream>
#include <nlohmann/json.hpp>
#include <sstream>
#include <string>
#include <vector>

#include "report/run_report.hpp"
#include "schedule/timing.hpp"
#include "tests/support/scratch.hpp"

namespace actorpp::testing {

inline std::string text_of(const std::filesystem::path& file) {
  std::ostringstream text;
  text << std::ifstream(file).rdbuf();
  return text.str();
}

inline bool contains(const std::string& text, const std::string& part) {
  return text.find(part) != std::string::npos;
}

/// Made-up events of a Llama of four blocks on two stages.
struct StagedRun {
  Scratch scratch;
  Topology topology = Topology::parse(R"(
model.config = { model_type = "llama", vocab_size = 256, hidden_size = 32, intermediate_size = 64, num_hidden_layers = 4, num_attention_heads = 2 }
data = { train = "random", seq_len = 16 }
pipeline = { stages = 2, chunks = 2 }
train = { steps = 3, batch_size = 8 }
output.dir = "run"
)",
                                      scratch.path() / "t.toml");
  ModelSpec model = describe_model(topology, {});
  Layout layout{.ranks = 2,
                .schedule = make_schedule("1f1b", {.stages = 2, .chunks = 2}),
                .blocks = {3, 1},
                .recompute = {0, 0},
                .devices = {"cpu", "cpu"}};
  std::ostringstream console;

  RunReport start(bool terminal = false) { return {topology, model, layout, console, terminal}; }

  /// Each block computes for a tenth of the step.
  StepEvent step(int64_t number, double seconds = 1,
                 const std::vector<int>& blocks = {3, 1}) const {
    StepEvent event{number, 5.0 / static_cast<double>(number), 2, 3e-4, 120, 128, seconds};
    const std::vector<int> bounds = model.piece_bounds(blocks);
    const auto costs = equal_piece_costs(layout.schedule.stage_of_piece);
    const Timing timing = time_schedule(layout.schedule, costs, KeepSpans::Yes);
    for (int stage = 0; stage < 2; ++stage) {
      WorkerProfile& worker = event.workers.emplace_back(WorkerProfile{
          blocks[stage] * seconds / 10, seconds / 20, seconds / 100, (stage + 1) * 1'000'000});
      for (int layer = bounds[stage]; layer < bounds[stage + 1]; ++layer) {
        const bool block = model.layers[layer].kind == LayerKind::Block;
        worker.layers.push_back({layer, block ? seconds / 30 : 1e-6, block ? seconds / 15 : 1e-6});
      }
      for (const auto& [action, begin, end] : timing.spans[stage]) {
        worker.spans.push_back({action, 1000.0 + number + begin / 10, 1000.0 + number + end / 10});
      }
    }
    return event;
  }

  std::string file(const char* name) const { return text_of(topology.output.dir / name); }

  std::vector<nlohmann::json> metrics() const {
    std::vector<nlohmann::json> events;
    std::istringstream lines(file("metrics.jsonl"));
    for (std::string line; std::getline(lines, line);)
      events.push_back(nlohmann::json::parse(line));
    return events;
  }
};

}  // namespace actorpp::testing
