// Adds a schedule, simulates it, and then trains with it in one process, without MPI_Init:
// build/examples/own-schedule
#include <torch/nn/modules/linear.h>

#include <iostream>

#include "actorpp/runtime.hpp"
#include "actorpp/schedule.hpp"
#include "actorpp/simulate.hpp"
#include "examples/check/plain.hpp"

using namespace actorpp;

constexpr std::string_view settings = R"(
data.shuffle = false
pipeline = { stages = 3, chunks = 4, schedule = "breadth-first", virtual_stages = 2 }
train.steps = 10
optimizer = { name = "sgd", lr = 0.05, clip_norm = 0 }
)";

/// The model loops through the stages, and each piece takes all microbatches in one go.
Schedule breadth_first(const ScheduleRequest& request) {
  Schedule schedule{.chunks = request.chunks};
  schedule.actions.resize(request.stages);
  const auto add = [&](ActionKind kind, int piece) {
    for (int microbatch = 0; microbatch < request.chunks; ++microbatch) {
      schedule.actions[piece % request.stages].push_back({kind, piece, microbatch});
    }
  };
  const int pieces = request.virtual_stages.value_or(1) * request.stages;
  for (int piece = 0; piece < pieces; ++piece) {
    schedule.stage_of_piece.push_back(piece % request.stages);
    add(ActionKind::Forward, piece);
  }
  for (int piece = pieces - 1; piece >= 0; --piece) add(ActionKind::Backward, piece);
  return schedule;
}

double bubble_of(const std::string& name, int virtual_stages) {
  const Schedule schedule =
      make_schedule(name, {.stages = 3, .chunks = 4, .virtual_stages = virtual_stages});
  return simulate(schedule, equal_piece_costs(schedule.stage_of_piece)).bubble;
}

int main() {
  add_schedule("breadth-first", breadth_first);
  std::cout << "bubble " << bubble_of("breadth-first", 2) << ", against 1f1b's "
            << bubble_of("1f1b", 1) << '\n';

  Model model;
  for (int layer = 0; layer < 6; ++layer) {
    model.layers.emplace_back(
        "residual" + std::to_string(layer), [] { return torch::nn::Linear(8, 8); },
        [](auto& linear, Values& values) {
          values.set("x", values.at("x") + linear(values.at("x")).tanh());
        });
  }
  model.loss = [](const Values& values) { return at::mse_loss(values.at("x"), values.at("y")); };
  const at::Tensor x = at::randn({64, 8});
  const Data data{.train = DataSource({{"x", x}, {"y", x.flip(1)}})};

  const Topology topology = Topology::parse(settings, "own-schedule");
  Runtime runtime(topology, model, data, {.console = &std::cout});
  runtime.train();
  check_against_plain_libtorch(runtime, model, data);
}
