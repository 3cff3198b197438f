// What the split backward gains: two stages of a user's modules under each schedule, on a core
// each. The schedules take turns step by step. `module-schedule-bench [ROUNDS]` prints a table.
#include <fmt/format.h>
#include <torch/nn/modules/linear.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <string>
#include <vector>

#include "actorpp/actorpp.hpp"

namespace {

using namespace actorpp;

constexpr int blocks = 8;
constexpr int64_t width = 256;
constexpr int64_t microbatch_rows = 256;
constexpr int warm_up_rounds = 3;
constexpr std::array schedules = {"1f1b", "interleaved", "zb-h1", "zbv"};

struct Block : torch::nn::Module {
  torch::nn::Linear up = register_module("up", torch::nn::Linear(width, 4 * width));
  torch::nn::Linear down = register_module("down", torch::nn::Linear(4 * width, width));

  at::Tensor forward(const at::Tensor& x) { return x + down(at::gelu(up(x))); }
};

Runtime make_runtime(std::string_view schedule, int chunks) {
  Model model{.loss = [](const Values& values) { return values.at("x").square().mean(); }};
  for (int index = 0; index < blocks; ++index) {
    model.layers.emplace_back(std::to_string(index), [] { return std::make_shared<Block>(); });
  }
  const int64_t rows = chunks * microbatch_rows;
  const std::string settings = fmt::format(
      R"(pipeline = {{ stages = 2, layers = "even", schedule = "{}", chunks = {}, device = "cpu" }}
         train = {{ batch_size = {}, threads = 1 }}
         optimizer = {{ name = "sgd", lr = 0.001 }})",
      schedule, chunks, rows);
  const Data data{.train = DataSource({{"x", at::randn({rows, width})}})};
  return {Topology::parse(settings, "module-schedule-bench"), model, data};
}

double step_seconds(Runtime& runtime) {
  const auto begin = std::chrono::steady_clock::now();
  runtime.step();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - begin).count();
}

double quantile(std::vector<double> values, double share) {
  std::ranges::sort(values);
  return values[static_cast<size_t>(share * static_cast<double>(values.size()))];
}

void compare(int chunks, int rounds) {
  std::vector<Runtime> runtimes;
  runtimes.reserve(schedules.size());
  for (const char* schedule : schedules) runtimes.push_back(make_runtime(schedule, chunks));
  std::array<std::vector<double>, schedules.size()> seconds;
  std::array<std::vector<double>, schedules.size()> speedups;
  for (int round = -warm_up_rounds; round < rounds; ++round) {
    for (size_t index = 0; index < schedules.size(); ++index) {
      const double taken = step_seconds(runtimes[index]);
      if (round < 0) continue;
      seconds[index].push_back(taken);
      speedups[index].push_back(seconds[0].back() / taken);
    }
  }
  for (size_t index = 0; index < schedules.size(); ++index) {
    fmt::print("| {} | {} | {:.0f} | {:.2f} | {:.2f} to {:.2f} |\n", chunks, schedules[index],
               1000 * quantile(seconds[index], 0.5), quantile(speedups[index], 0.5),
               quantile(speedups[index], 0.25), quantile(speedups[index], 0.75));
  }
}

}  // namespace

int main(int argc, char** argv) {
  use_pooled_allocator();
  try {
    const int rounds = std::max(1, argc > 1 ? std::stoi(argv[1]) : 15);
    fmt::print("| Chunks | Schedule | ms a step | Speed over 1f1b | Its quartiles |\n");
    fmt::print("|---|---|---|---|---|\n");
    for (const int chunks : {2, 4, 8}) compare(chunks, rounds);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
