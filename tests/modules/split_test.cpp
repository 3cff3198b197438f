// One layer's F, B and W, outside any run, and the loads that are traced for them.
#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>

#include <cmath>
#include <cstdlib>

#include "base/value_names.hpp"
#include "device/device.hpp"
#include "modules/bind.hpp"
#include "tests/modules/awkward_model.hpp"
#include "tests/support/tensor_test.hpp"

using namespace actorpp;
using namespace actorpp::testing;
namespace nn = torch::nn;

namespace {

thread_local int products = 0;

/// Of this thread, in `work`.
int count_products(const std::function<void()>& work) {
  const auto begin = [](const at::RecordFunction& call) -> std::unique_ptr<at::ObserverContext> {
    const std::string_view name = call.name();
    if (name == "aten::mm" || name == "aten::addmm" || name == "aten::bmm") ++products;
    return nullptr;
  };
  const auto callback = at::addThreadLocalCallback(at::RecordFunctionCallback(begin));
  const auto stop = c10::make_scope_exit([&] { at::removeCallback(callback); });
  products = 0;
  work();
  return products;
}

at::Device test_device() {
  const char* name = std::getenv("TEST_DEVICE");
  const at::Device device = name != nullptr && std::string_view(name) == "cuda"
                                ? at::Device(at::kCUDA, 0)
                                : at::Device(at::kCPU);
  device_of(device);
  return device;
}

/// The layer comes second, so that its input needs a gradient.
BoundModel bound_with(const Layer& layer, at::IntArrayRef sample,
                      const std::vector<std::string>& settings = {}) {
  Model model{.loss = [](const Values& values) { return values.at("x").sum(); }};
  model.layers.emplace_back("first", [size = sample.back()] { return nn::Linear(size, size); });
  model.layers.push_back(layer);
  const Data data{.train = DataSource({{"x", at::ones(sample).unsqueeze(0)}})};
  return bind_model(model, Topology::parse("", "split.toml", settings), data);
}

/// That layer on buckets of its own, after one forward.
class OneMicrobatch {
 public:
  OneMicrobatch(const Layer& layer, bool resharded, bool input_gradient = true)
      : bound_(bound_with(layer, {length, width})), device_(test_device()) {
    for (const int bucket : bound_.spec.layers[2].buckets) {
      const at::Tensor weights = numbers({bound_.spec.buckets[bucket].elements});
      views_.push_back({weights, at::zeros_like(weights), &revision_, resharded});
    }
    layer_ = bound_.layer_factory(bound_.spec, 2, views_);
    Values inputs;
    inputs.set("user.x", numbers({3, length, width}), input_gradient);
    inputs.set(value_names::samples, at::arange(3));
    backward_ = layer_->forward(inputs, {}).backward;
  }

  /// Returns the input's gradient. Resharded weights are NaN afterwards.
  at::Tensor backward(WeightWork* deferred) {
    Values gradients;
    gradients.set("user.x", numbers({3, length, width}).flip(0));
    const Values found = std::exchange(backward_, nullptr)->run(gradients, deferred);
    for (const BucketView& view : views_) {
      if (view.resharded) view.weights.fill_(NAN);
    }
    return found.empty() ? at::zeros({}) : found.at("user.x").cpu();
  }

  at::Tensor gradient() const { return views_.front().gradient.cpu().clone(); }

 private:
  at::Tensor numbers(at::IntArrayRef shape) const {
    const at::Tensor order = at::arange(c10::multiply_integers(shape), at::kFloat);
    return (order.square().sin() / 2).view(shape).to(device_);
  }

  BoundModel bound_;
  at::Device device_;
  int64_t revision_ = 1;
  std::vector<BucketView> views_;
  std::unique_ptr<LayerInstance> layer_;
  std::unique_ptr<Backward> backward_;
};

void run(WeightWork& work) {
  for (auto& each : work) std::exchange(each, nullptr)();
}

struct Mlp : nn::Module {
  nn::Linear up = register_module("up", nn::Linear(width, 5 * width));
  nn::Linear down = register_module("down", nn::Linear(5 * width, width));

  at::Tensor forward(const at::Tensor& x) { return down(up(x).sin()); }
};

template <class Module>
Layer layer_of() {
  return {"layer", [] { return std::make_shared<Module>(); }};
}

/// A layer of one parameter, which replaces "x" with `function(x, parameter)`.
template <class Function>
Layer layer_of(const std::vector<int64_t>& shape, Function function, bool trained = true) {
  const auto make = [=] {
    nn::Identity module;
    module->register_parameter("weight", at::ones(shape), trained);
    return module;
  };
  return {"layer", make, [=](auto& module, Values& values) {
            values.set("x", function(values.at("x"), module->parameters().front()));
          }};
}

}  // namespace

TEST_CASE(
    "a split backward has the products and gradients of a fused one, and defers the weights'") {
  const auto check = [](const Layer& layer, bool resharded, bool input_gradient, int in_input_pass,
                        int in_weight_pass) {
    CAPTURE(resharded);
    CAPTURE(input_gradient);
    OneMicrobatch fused(layer, resharded, input_gradient);
    at::Tensor expected;
    CHECK(count_products([&] { expected = fused.backward(nullptr); }) ==
          in_input_pass + in_weight_pass);

    OneMicrobatch split(layer, resharded, input_gradient);
    WeightWork work;
    CHECK(count_products([&] { CHECK(split.backward(&work).equal(expected)); }) == in_input_pass);
    CHECK_FALSE(split.gradient().any().item<bool>());
    CHECK(count_products([&] { run(work); }) == in_weight_pass);
    CHECK(split.gradient().allclose(fused.gradient(), 1e-5, 1e-5));
    CHECK(fused.gradient().any().item<bool>());
  };
  SUBCASE("two linears") {
    for (const bool resharded : {false, true}) check(layer_of<Mlp>(), resharded, true, 2, 2);
    check(layer_of<Mlp>(), false, false, 0, 3);
    check(layer_of<Mlp>(), true, false, 1, 2);  // the hidden rows' gradient reads a weight
  }
  SUBCASE("a tangle") {
    // B has the 7 products for activations, and the custom function's for its weight.
    check(layer_of<Tangle>(), false, true, 8, 10);
    check(layer_of<Tangle>(), false, false, 0, 17);
    // The weights of 1, 7 and 8 are plain. The others' gradients go on to what reads a weight.
    check(layer_of<Tangle>(), true, true, 15, 3);
    check(layer_of<Tangle>(), true, false, 14, 3);
  }
  SUBCASE("a weight for each sample") {
    const Layer layer = layer_of({width, width}, [](const at::Tensor& x, const at::Tensor& weight) {
      const at::Tensor each = weight.expand({x.size(0), width, width});
      return x.baddbmm(x.bmm(each).tanh(), each);
    });
    for (const bool resharded : {false, true}) check(layer, resharded, true, 2, 2);
  }
  SUBCASE("a hook on a first product's result, which may read the weight") {
    const Layer layer = layer_of({width, width}, [](const at::Tensor& x, const at::Tensor& weight) {
      const at::Tensor rows = x.flatten(0, 1).mm(weight);
      rows.register_hook([scale = weight.detach()[0]](const at::Tensor& g) { return g * scale; });
      return rows.view_as(x);
    });
    check(layer, false, false, 0, 1);
    check(layer, true, false, 1, 0);
    check(layer, true, true, 1, 1);
  }
}

TEST_CASE("B frees what W does not read, and W the rest") {
  std::map<std::string, c10::weak_intrusive_ptr<c10::StorageImpl>> storages;
  const auto watched = [&](const std::string& name, const at::Tensor& tensor) {
    storages.insert_or_assign(name, tensor.storage().getWeakStorageImpl());
    return tensor;
  };
  const auto alive = [&] {
    std::string names;
    for (const auto& [name, storage] : storages) names += storage.expired() ? "" : name + " ";
    return names;
  };
  const auto forward = [&](const at::Tensor& x, const at::Tensor& weight) {
    const at::Tensor angle = watched("angle", watched("input", x) * 2);
    return watched("output", watched("factor", angle.sin()).matmul(watched("scaled", weight * 2)));
  };
  OneMicrobatch microbatch(layer_of({width, width}, forward), false);
  CHECK(alive() == "angle factor input scaled ");
  WeightWork work;
  microbatch.backward(&work);
  CHECK(alive() == "factor ");
  run(work);
  CHECK(alive().empty());
}

TEST_CASE("traced loads follow the split and the precision") {
  for (const auto& [precision, bytes] : {std::pair{"fp32", 4}, {"bf16", 2}, {"fp16", 2}}) {
    const BoundModel bound =
        bound_with(layer_of<Mlp>(), {width}, {std::string("train.precision=") + precision});
    const LayerLoad& first = bound.spec.layers[1].load;
    CHECK(first.backward_input_flops == 0);
    CHECK(first.backward_weight_flops == first.forward_flops);
    const LayerLoad& load = bound.spec.layers[2].load;
    CHECK(load.forward_flops == 2 * 2 * width * 5 * width);
    CHECK(load.backward_input_flops == load.forward_flops);
    CHECK(load.backward_weight_flops == load.forward_flops);
    // The engine's own values are the same in every layer.
    CHECK(load.output_bytes - bound.spec.layers[0].load.output_bytes == width * (bytes - 4));
    // The sine's argument and result, and the output.
    CHECK(load.saved_bytes == (5 + 5 + 1) * width * bytes);
    // Each linear's input and its output's gradient, and one number in place of its weight, which
    // the two traced samples share.
    CHECK(load.queued_bytes == (2 * (1 + 5) * width + 1) * bytes);
  }
}

TEST_CASE("traced loads of convolutions, frozen weights and custom functions") {
  const auto load_of = [](const Layer& layer, at::IntArrayRef sample,
                          const std::vector<std::string>& settings = {}) {
    return bound_with(layer, sample, settings).spec.layers[2].load;
  };
  const auto convolve = [](const at::Tensor& x, const at::Tensor& w) { return at::conv2d(x, w); };
  const auto grow = [](const at::Tensor& x, const at::Tensor& w) {
    return at::conv_transpose2d(x, w);
  };
  for (const Layer& layer : {layer_of({5, 2, 3, 3}, convolve), layer_of({2, 5, 3, 3}, grow)}) {
    const LayerLoad load = load_of(layer, {2, 6, 6}, {"parallel.zero=3"});
    CHECK(load.forward_flops > 0);
    CHECK(load.backward_input_flops == load.forward_flops);
    CHECK(load.backward_weight_flops == load.forward_flops);
  }
  const LayerLoad frozen = load_of(layer_of({5, 2, 3, 3}, convolve, false), {2, 6, 6});
  CHECK(frozen.backward_input_flops == frozen.forward_flops);
  CHECK(frozen.backward_weight_flops == 0);
  CHECK(frozen.queued_bytes == 0);

  const auto custom = [](const at::Tensor& x, const at::Tensor& w) {
    return BothAtOnce::apply(x, w);
  };
  const LayerLoad whole =
      load_of(layer_of({8, 8}, custom), {8}, {"train.batch_size=32", "pipeline.chunks=2"});
  CHECK(whole.backward_input_flops == 2 * whole.forward_flops);
  CHECK(whole.backward_weight_flops == 0);
  CHECK(whole.queued_bytes == 8 * 8 * 4 / 16);  // one gradient for a microbatch of 16

  // igamma has no derivative by its first argument, which matters only if the loss uses it.
  const Layer metric("layer", [](Values& values) {
    values.set("metric", values.at("x").abs().igamma(at::ones({})));
  });
  CHECK_NOTHROW(load_of(metric, {8}));
}
