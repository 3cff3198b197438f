#pragma once

#include <torch/csrc/autograd/custom_function.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>

#include <limits>

#include "actorpp/data.hpp"
#include "actorpp/model.hpp"

// A model of 9 layers with everything that is easy to get wrong.
namespace actorpp::testing {

inline constexpr int64_t vocabulary = 7;
inline constexpr int64_t width = 6;
inline constexpr int64_t length = 4;

/// Hands on a view of a parameter, and values that carry no gradient or that nobody uses.
struct Opening : torch::nn::Module {
  torch::nn::Embedding table = register_module("table", torch::nn::Embedding(vocabulary, width));
  at::Tensor offset = register_parameter("offset", at::randn({width}));

  void forward(Values& values) {
    const at::Tensor x = table(values.at("x")) * values.at("gain");
    values.set("x", x);
    values.set("skip", x.sin());
    values.set("offset", offset.view({1, 1, width}));
    values.set("unused", x.cos());
    values.set("gate", x.detach().sigmoid());
    values.set("rounds", at::scalar_tensor(2, at::kLong));
  }
};

/// Uses one weight twice, has others that are frozen or unused, and transposes its output.
struct Twice : torch::nn::Module {
  torch::nn::Linear linear = register_module("linear", torch::nn::Linear(width, width));
  at::Tensor scale = register_parameter("scale", at::scalar_tensor(0.9));
  at::Tensor frozen = register_parameter("frozen", at::randn({width}), /*requires_grad=*/false);
  at::Tensor unused = register_parameter("unused", at::randn({3}));

  void forward(Values& values) {
    at::Tensor x = values.at("x");
    for (int round = 0; round < values.at("rounds").item<int>(); ++round) x = linear(x).tanh();
    // Without the sine, the next layer's BatchNorm would undo the scale.
    values.set("x", (x * scale + frozen).sin().transpose(1, 2));
  }
};

/// Has constant buffers, and one that it both reads and changes.
struct Attend : torch::nn::Module {
  torch::nn::Linear query = register_module("query", torch::nn::Linear(width, width));
  at::Tensor mask = register_buffer(
      "mask", at::full({length, length}, -std::numeric_limits<float>::infinity()).triu(1));
  at::Tensor kept = register_buffer("kept", at::arange(width).ne(1));
  at::Tensor drift = register_buffer("drift", at::zeros({width}));

  at::Tensor forward(const at::Tensor& transposed) {
    const at::Tensor x = transposed.transpose(1, 2) + drift;
    if (is_training()) drift.add_(x.detach().flatten(0, 1).mean(0), 0.1);
    return (query(x).matmul(x.transpose(1, 2)) + mask).softmax(2).matmul(x) * kept;
  }
};

/// A product whose backward computes both gradients, whichever is asked for.
struct BothAtOnce : torch::autograd::Function<BothAtOnce> {
  using Tensors = std::vector<at::Tensor>;

  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& x,
                            const at::Tensor& weight) {
    context->save_for_backward({x, weight});
    return x.mm(weight);
  }
  static Tensors backward(torch::autograd::AutogradContext* context, Tensors gradients) {
    const Tensors saved = context->get_saved_variables();
    const at::Tensor& gradient = gradients.front();
    return {gradient.mm(saved[1].t().type_as(gradient)),
            saved[0].t().type_as(gradient).mm(gradient)};
  }
};

/// Has what makes a backward hard to split. Its 9 products are numbered.
struct Tangle : torch::nn::Module {
  at::Tensor matrix(const std::string& name, at::IntArrayRef shape = {width, width}) {
    return register_parameter(name, at::randn(shape) / 3);
  }
  at::Tensor shared = matrix("shared");
  at::Tensor direction = matrix("direction");
  at::Tensor left = matrix("left", {width, 2});
  at::Tensor right = matrix("right", {2, width});
  at::Tensor packed = matrix("packed", {2 * width, width});
  at::Tensor hooked = matrix("hooked");
  at::Tensor positions = matrix("positions", {length, width});
  at::Tensor shift = matrix("shift", {width});

  Tangle() {
    hooked.register_hook(
        [this](const at::Tensor& gradient) { return gradient * hooked.detach().cos(); });
  }

  at::Tensor forward(const at::Tensor& given) {
    at::Tensor x = at::linear(given, shared);             // 1
    x.add_(shift);                                        // in place on a view
    x = (x + positions.mm(shared)).flatten(0, 1).tanh();  // 2, of parameters alone
    x = BothAtOnce::apply(x, shared).tanh();              // 3
    const at::Tensor derived = direction / direction.norm(2, 1, true) + left.mm(right);  // 4
    x = x + x.mm(derived).sin().mm(derived);                                             // 5, 6
    const std::vector<at::Tensor> halves = packed.chunk(2);
    const at::Tensor gate = at::linear(x, halves[0], shift);  // 7
    if (gate.requires_grad()) gate.register_hook([](const at::Tensor& each) { return each / 2; });
    x = x + gate.sigmoid() * halves[1].mm(x.t()).t();  // 8, with the weight on the left
    x = x.addmm(x.cos(), hooked);                      // 9
    return given + x.view_as(given);
  }
};

inline Model awkward_model(double dropout = 0) {
  Model model;
  model.layers = {
      {"opening", [] { return std::make_shared<Opening>(); }},
      {"twice", [] { return std::make_shared<Twice>(); }},
      // With the usual epsilon, a microbatch of little variance magnifies rounding many times over.
      {"norm", [] { return torch::nn::BatchNorm1d(torch::nn::BatchNormOptions(width).eps(0.1)); }},
      {"in_place", [](Values& values) { values.at("x").tanh_(); }},
      {"attend", [] { return std::make_shared<Attend>(); }},
      {"frozen",
       [] {
         torch::nn::Linear linear(width, width);
         for (const at::Tensor& parameter : linear->parameters()) parameter.requires_grad_(false);
         return linear;
       },
       [dropout](auto& linear, Values& values) {
         values.set("x", at::dropout(linear(values.at("x")), dropout, linear->is_training()));
       }},
      {"join",
       [](Values& values) {
         values.set("x",
                    values.at("x") * values.at("gate") + values.at("skip") + values.at("offset"));
       }},
      {"tangle", [] { return std::make_shared<Tangle>(); }},
      {"head", [] { return torch::nn::Linear(width, vocabulary); }},
  };
  model.tied = {{"head.weight", "opening.table.weight"}};
  model.loss = [](const Values& values) {
    return at::cross_entropy_loss(values.at("x").flatten(0, 1), values.at("y").flatten());
  };
  model.count = [](const Batch& batch) { return batch.at("y").ge(0).sum().item<int64_t>(); };
  model.correct = [](const Values& values) {
    return values.at("x").argmax(2).eq(values.at("y")).sum();
  };
  return model;
}

/// The samples score 0 to 4 tokens.
inline Batch awkward_samples(int64_t count) {
  const at::Tensor number = at::arange(count).unsqueeze(1);
  const at::Tensor position = at::arange(length);
  const at::Tensor x = (number * 3 + position * (number % 3 + 1)) % vocabulary;
  return {{"x", x},
          {"y", ((x + 2) % vocabulary).masked_fill(position >= (number + 2) % 5, -100)},
          {"gain", at::scalar_tensor(0.5)}};
}

inline Data awkward_data() {
  return {.train = DataSource(awkward_samples(23)), .eval = DataSource(awkward_samples(5))};
}

}  // namespace actorpp::testing
