#pragma once

#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/normalization.h>
#include <torch/nn/modules/rnn.h>

#include <cstdlib>

#include "actorpp/data.hpp"
#include "actorpp/model.hpp"

// torch::nn's own modules, on fp32 images of 2 by 4 by 4.
namespace actorpp::testing {

struct Convolutions : torch::nn::Module {
  torch::nn::LayerNorm whole =
      register_module("whole", torch::nn::LayerNorm(std::vector<int64_t>{2, 4, 4}));
  torch::nn::Conv2d down = register_module(
      "down",
      torch::nn::Conv2d(torch::nn::Conv2dOptions(2, 8, 3).padding(1).stride(2).bias(false)));
  torch::nn::BatchNorm2d batch = register_module("batch", torch::nn::BatchNorm2d(8));
  torch::nn::ConvTranspose2d up = register_module(
      "up", torch::nn::ConvTranspose2d(torch::nn::ConvTranspose2dOptions(8, 8, 2).groups(2)));
  torch::nn::GroupNorm group = register_module("group", torch::nn::GroupNorm(2, 8));

  /// Gives a sequence of 9 rows, with the samples second.
  at::Tensor forward(const at::Tensor& images) {
    const at::Tensor x = batch(down(whole(images))).tanh();
    return group(up(x.contiguous(at::MemoryFormat::ChannelsLast))).flatten(2).permute({2, 0, 1});
  }
};

template <class Recurrent>
struct Sequence : torch::nn::Module {
  torch::nn::LayerNorm norm =
      register_module("norm", torch::nn::LayerNorm(std::vector<int64_t>{8}));
  torch::nn::MultiheadAttention attention =
      register_module("attention", torch::nn::MultiheadAttention(8, 2));
  Recurrent recurrent = register_module("recurrent", Recurrent(8, 8));

  at::Tensor forward(const at::Tensor& rows) {
    const at::Tensor x = norm(rows);
    return std::get<0>(recurrent(rows + std::get<0>(attention(x, x, x)))).mean(0);
  }
};

inline Model stock_model() {
  Model model;
  model.layers = {{"convolutions", [] { return std::make_shared<Convolutions>(); }},
                  {"sequence", [] { return std::make_shared<Sequence<torch::nn::LSTM>>(); }},
                  {"head", [] { return torch::nn::Linear(8, 2); }}};
  if (std::getenv("EMULATED_GPUS") != nullptr) {  // the emulator lacks the fused LSTM cell
    model.layers[1] = {"sequence", [] { return std::make_shared<Sequence<torch::nn::RNN>>(); }};
  }
  model.loss = [](const Values& values) { return at::mse_loss(values.at("x"), values.at("y")); };
  return model;
}

inline Data stock_data() {
  const at::Tensor images = at::arange(16 * 32.0).square().sin().view({16, 2, 4, 4});
  const DataSource source({{"x", images}, {"y", images.mean({2, 3}) * 4 + 1}});
  return {source, source};
}

}  // namespace actorpp::testing
