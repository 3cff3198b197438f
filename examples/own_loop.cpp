// One's own loop, batches and learning rate. Each half of the ranks tries another peak rate on a
// communicator of its own: mpirun -n 4 build/examples/own-loop
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>

#include <iostream>

#include "actorpp/mpi.hpp"
#include "examples/check/plain.hpp"

using namespace actorpp;
namespace nn = torch::nn;

constexpr std::string_view settings = R"(
pipeline = { stages = 2, chunks = 3 }
train.batch_size = 8
optimizer = { name = "sgd", clip_norm = 0 }
)";

constexpr int64_t vocabulary = 11;
constexpr int64_t padding = -100;  // what cross_entropy_loss ignores

Model next_token_model() {
  Model model;
  model.layers = {
      {"embed", [] { return nn::Embedding(vocabulary, 16); }},
      {"mix", [] { return nn::Linear(16, 16); }},
      {"squash", [](Values& values) { values.set("x", values.at("x").tanh()); }},
      {"head", [] { return nn::Linear(16, vocabulary); }},
  };
  model.tied = {{"head.weight", "embed.weight"}};
  model.loss = [](const Values& values) {
    return at::cross_entropy_loss(values.at("x").flatten(0, 1), values.at("next").flatten());
  };
  model.count = [](const Batch& batch) {
    return batch.at("next").ne(padding).sum().item<int64_t>();
  };
  return model;
}

/// Counting, for 1 to 6 tokens.
Batch sequences(const at::Tensor& indices) {
  const at::Tensor position = at::arange(6);
  const at::Tensor tokens = (indices.unsqueeze(1) + position) % vocabulary;
  const at::Tensor beyond = position > indices.unsqueeze(1) % 6;
  return {{"x", tokens}, {"next", ((tokens + 1) % vocabulary).masked_fill(beyond, padding)}};
}

void train(MPI_Comm half, double peak) {
  const Topology topology = Topology::parse(settings, "own-loop");
  const Model model = next_token_model();
  const auto rate = [peak](int64_t step) { return peak * std::min(1.0, step / 4.0); };

  Runtime runtime(topology, model, Data{}, half);
  double loss = 0;
  for (int64_t step = 1; step <= 50; ++step) {
    runtime.set_learning_rate(rate(step));
    loss = runtime.step(sequences(at::arange(8 * (step - 1), 8 * step))).loss;
    if (loss < 0.2) break;
  }
  if (runtime.rank() == 0) {
    std::cout << "peak " << peak << ": loss " << loss << " at step " << runtime.steps_taken()
              << '\n';
  }
  check_against_plain_libtorch(runtime, model, {.train = DataSource(400, sequences)}, rate);
}

int main() {
  int provided = 0;
  int rank = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &provided);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm half = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, rank % 2, rank, &half);
  train(half, rank % 2 == 0 ? 0.1 : 0.3);
  MPI_Comm_free(&half);
  MPI_Finalize();
}
