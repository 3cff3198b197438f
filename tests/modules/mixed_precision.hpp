#pragma once

#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>
#include <torch/nn/module.h>

#include <algorithm>

#include "examples/check/plain.hpp"
#include "ops/activation_type.hpp"
#include "tests/support/tensor_test.hpp"

namespace actorpp::testing {

/// Plain PyTorch's mixed precision: fp32 parameters, layers under autocast, and an fp32 loss.
/// With `round_weights`, a forward sees every parameter rounded to `type`, as it does under FSDP.
inline Model under_autocast(Model model, at::ScalarType type, bool round_weights) {
  struct Made {
    Layer::Instance instance;
    auto ptr() const { return instance.module; }
  };
  const auto forward = [=](const Made& made, Values& values) {
    std::vector<std::pair<at::Tensor, at::Tensor>> masters;
    if (round_weights && made.ptr()) {
      for (const at::Tensor& parameter : made.ptr()->parameters()) {
        masters.emplace_back(parameter, parameter.variable_data());
        parameter.set_data(parameter.detach().to(type).to(at::kFloat));
      }
    }
    at::autocast::set_autocast_dtype(at::kCPU, type);
    at::autocast::set_autocast_enabled(at::kCPU, true);
    const auto leave = c10::make_scope_exit([&] {
      for (const auto& [parameter, master] : masters) parameter.set_data(master);
      at::autocast::set_autocast_enabled(at::kCPU, false);
      at::autocast::clear_cache();
    });
    made.instance.forward(values);
  };
  for (Layer& layer : model.layers) {
    layer = Layer(layer.name(), [layer] { return Made{layer.make()}; }, forward);
  }
  model.loss = [loss = model.loss](Values values) {
    values.set("x", values.at("x").to(at::kFloat));
    return loss(values);
  };
  return model;
}

/// In fp32, the examples' check. In 16 bits, every tensor's change is compared with that of plain
/// LibTorch in fp32, and the yardstick is how far plain mixed precision is from that.
inline void check_training(Runtime& runtime, const Model& model, const Data& data) {
  const at::ScalarType type = ops::activation_type(runtime.topology().train.precision);
  if (type == at::kFloat) {
    CHECK_NOTHROW(check_against_plain_libtorch(runtime, model, data));
    return;
  }
  const PlainTraining exact = train_in_plain_libtorch(runtime, model, data);
  // Equal infinities, as in a mask, are no distance apart.
  const auto distance = [](const at::Tensor& one, const at::Tensor& other) {
    return one.sub(other).masked_fill(one.eq(other), 0).norm().item<double>();
  };
  // One tensor's error under autocast may be small by chance, so the yardstick is the largest.
  double share = 0;
  for (const bool round_weights : {false, true}) {
    const PlainTraining mixed =
        train_in_plain_libtorch(runtime, under_autocast(model, type, round_weights), data);
    for (const auto& [name, end] : exact.end) {
      const double change = distance(end, exact.start.at(name));
      if (change > 0) share = std::max(share, distance(mixed.end.at(name), end) / change);
    }
  }
  // Our roundings are others, of the same size, and an embedding's rows have 16 bits besides.
  const double allowed_share = 3 * share;
  REQUIRE(allowed_share < 0.5);  // or a gradient that is half missing would pass
  for (const auto& entry : exact.end) {
    CAPTURE(entry.first);
    const double change = distance(entry.second, exact.start.at(entry.first));
    const double error = distance(runtime.parameter(entry.first), entry.second);
    CHECK(error <= allowed_share * change);
  }
}

}  // namespace actorpp::testing
