// Trains one's own module on every rank: mpirun -n 4 build/examples/data-parallel
#include <torch/nn/modules/linear.h>

#include "actorpp/mpi.hpp"
#include "examples/check/plain.hpp"

using namespace actorpp;

struct Net : torch::nn::Module {
  torch::nn::Linear hidden = register_module("hidden", torch::nn::Linear(8, 32));
  torch::nn::Linear output = register_module("output", torch::nn::Linear(32, 1));
  at::Tensor forward(const at::Tensor& x) { return output(hidden(x).tanh()); }
};

int main() {
  int provided = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &provided);
  const at::Tensor x = at::arange(256 * 8).sin().view({256, 8});
  const Data data{.train = DataSource({{"x", x}, {"y", x.square().mean(1, true)}})};
  const Model model{.layers = {{"net", [] { return std::make_shared<Net>(); }}},
                    .loss = [](const Values& v) { return at::mse_loss(v.at("x"), v.at("y")); }};
  const char* settings = R"(data.shuffle = false
                            optimizer = { name = "sgd", lr = 0.1, clip_norm = 0 })";
  {
    Runtime runtime(Topology::parse(settings, "data-parallel"), model, data, MPI_COMM_WORLD);
    for (int step = 0; step < 20; ++step) runtime.step();
    check_against_plain_libtorch(runtime, model, data);
  }
  MPI_Finalize();
}
