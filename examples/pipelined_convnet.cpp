// A convolutional network with BatchNorm and a long skip connection, in four stages:
// mpirun -n 4 build/examples/pipelined-convnet
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/conv.h>

#include <iostream>

#include "actorpp/mpi.hpp"
#include "examples/check/plain.hpp"

using namespace actorpp;
namespace nn = torch::nn;

constexpr std::string_view settings = R"(
data.shuffle = false
pipeline = { stages = 4, chunks = 4, schedule = "zb-h1", recompute = true }
train.batch_size = 16
optimizer = { name = "sgd", lr = 0.05, momentum = 0.9, clip_norm = 0 }
)";

struct ConvBlock : nn::Module {
  ConvBlock(int in, int out)
      : conv(register_module("conv",
                             nn::Conv2d(nn::Conv2dOptions(in, out, 3).padding(1).bias(false)))),
        norm(register_module("norm", nn::BatchNorm2d(out))) {}
  at::Tensor forward(const at::Tensor& x) { return at::silu(norm(conv(x))); }

  nn::Conv2d conv;
  nn::BatchNorm2d norm;
};

Model denoiser() {
  Model model;
  model.layers.emplace_back(
      "stem", [] { return std::make_shared<ConvBlock>(1, 8); },
      [](auto& stem, Values& values) {
        values.set("skip", stem->forward(values.at("x")));
        values.set("x", at::avg_pool2d(values.at("skip"), 2));
      });
  for (const std::string name : {"middle1", "middle2", "middle3", "middle4"}) {
    model.layers.emplace_back(name, [] { return std::make_shared<ConvBlock>(8, 8); });
  }
  model.layers.emplace_back("join", [](Values& values) {
    const at::Tensor grown = at::upsample_nearest2d(values.at("x"), {16, 16});
    values.set("x", at::cat({grown, values.at("skip")}, 1));
    values.erase("skip");
  });
  model.layers.emplace_back("pixels", [] { return nn::Conv2d(16, 1, 1); });
  model.loss = [](const Values& values) {
    return at::mse_loss(values.at("x"), values.at("clean"));
  };
  return model;
}

/// Each picture is a wave, made when it is asked for.
Batch pictures(const at::Tensor& indices) {
  const at::Tensor number = indices.to(at::kFloat).view({-1, 1, 1, 1});
  const at::Tensor pixel = at::arange(256, at::kFloat).view({1, 1, 16, 16});
  const at::Tensor clean = (pixel * 0.4 + number).sin();
  return {{"x", clean + 0.3 * (pixel * pixel + 7 * number).cos()}, {"clean", clean}};
}

void train() {
  const Topology topology = Topology::parse(settings, "pipelined-convnet");
  const Model model = denoiser();
  const Data data{.train = DataSource(1000, pictures), .eval = DataSource(20, pictures)};
  Runtime runtime(topology, model, data, MPI_COMM_WORLD);
  for (int step = 0; step < 10; ++step) runtime.step();
  const EvalEvent evaluation = runtime.evaluate();
  if (runtime.rank() == 0) std::cout << "evaluation loss " << evaluation.loss << '\n';
  check_against_plain_libtorch(runtime, model, data);
}

int main() {
  int provided = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &provided);
  train();
  MPI_Finalize();
}
