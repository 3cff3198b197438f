#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>

#include <limits>
#include <list>

#include "comm/packing.hpp"
#include "engine/fp8_transfer.hpp"
#include "engine/loading.hpp"
#include "nn/components/linear.hpp"
#include "ops/ops.hpp"
#include "store/starting_weights.hpp"
#include "tests/spec/small_models.hpp"
#include "tests/support/tensor_test.hpp"
#include "zero/bucket_state.hpp"

namespace actorpp::testing {
namespace {

at::Tensor drawn(at::IntArrayRef sizes, uint64_t seed, double deviation = 1) {
  at::Tensor x = at::empty(sizes);
  ops::fill_normal(x, seed, deviation);
  return x;
}

double relative_error(const at::Tensor& actual, const at::Tensor& exact) {
  return actual.to(at::kFloat).sub(exact).norm().div(exact.norm()).item<double>();
}

/// The first linear of GPT-2's first block, on the buckets that a worker would hold.
struct OneLinear {
  explicit OneLinear(const std::string& fp8_keys)
      : topology(topology_with(small_gpt2 + "[train]\nprecision = 'fp8'\n[fp8]\n" + fp8_keys)),
        spec(describe_model(topology, {})) {
    const auto initial = starting_weights(spec, {}, topology.train.seed);
    for (const int index : spec.layers[1].buckets) {
      buckets
          .emplace_back(spec.buckets[index], topology.train.precision, optimizer.get(),
                        Memory{at::kCPU})
          .load([&](const auto& slice) { load_slice(*initial, slice); });
      views.push_back(buckets.back().view(1));
    }
    const nn::LayerWeights weights(spec, 1, views);
    weight = weights.at("attn.c_attn.weight");
    history = weights.find("attn.c_attn.amax_history_2");
    linear.emplace(weights, *spec.layers[1].linears.front());
  }

  /// The output, and after a backward from `gradient`, if there is one, the input's gradient.
  std::pair<at::Tensor, at::Tensor> run(const at::Tensor& x, const at::Tensor& gradient = {}) {
    Values values;
    values.set("x", x.to(at::kBFloat16), true);
    const Context context{gradient.defined() ? Mode::Train : Mode::Evaluate};
    nn::Pass pass(values, context, 1);
    pass.put("x", (*linear)(pass, pass.get("x")));
    const ForwardResult result = pass.finish();
    if (!gradient.defined()) return {result.outputs.at("x"), {}};
    values.set("x", gradient.to(at::kBFloat16));
    return {result.outputs.at("x"), result.backward->run(values, nullptr).at("x")};
  }

  double forward_error(const at::Tensor& x) {
    return relative_error(run(x).first, x.mm(weight.value.to(at::kFloat)));
  }

  void update(protocol::Update order = {.update = 1}) {
    for (BucketState& bucket : buckets) bucket.update(order);
  }

  Topology topology;
  std::unique_ptr<GroupOptimizer> optimizer = make_optimizer({}, {});
  ModelSpec spec;
  std::list<BucketState> buckets;
  std::vector<BucketView> views;
  nn::Weight weight;
  nn::Weight history;
  std::optional<nn::Linear> linear;
};

at::Tensor filled(int64_t width, double value) { return at::empty({3, width}).fill_(value); }

TEST_CASE("an fp8 linear's three products err as their formats do, however small the gradient") {
  for (const std::string recipe : {"delayed", "current"}) {
    for (const std::string format : {"hybrid", "e4m3"}) {
      CAPTURE(recipe);
      CAPTURE(format);
      OneLinear one("recipe = '" + recipe + "'\nformat = '" + format + "'");
      const at::Tensor x = drawn({21, 16}, 1, 1e3);
      const at::Tensor gradient = drawn({21, 48}, 2, 1e-9);
      one.run(x, gradient);
      one.update();

      // A factor in e4m3 errs by about 2.7%, and one in e5m2 by twice that.
      const auto about = [](double error) { return doctest::Approx(error).scale(0).epsilon(0.2); };
      const double backward_error = format == "hybrid" ? 0.059 : 0.037;
      const at::Tensor of_input = one.run(x, gradient).second;
      CHECK(one.forward_error(x) == about(0.037));
      CHECK(relative_error(of_input, gradient.mm(one.weight.value.to(at::kFloat).t())) ==
            about(backward_error));
      CHECK(relative_error(one.weight.gradient, x.t().mm(gradient)) == about(backward_error));

      one.update({.update = 2, .lr = 1, .gradient_scale = 1e9});
      CHECK(one.forward_error(x) < 0.06);  // the new weights, far from the old ones
    }
  }
}

TEST_CASE("delayed scaling starts in bf16, and then saturates beyond what its history holds") {
  OneLinear one("amax_history = 2");
  const at::Tensor x = drawn({21, 16}, 1);
  CHECK(one.forward_error(x) < 0.005);
  one.update({.skip = true});
  CHECK(one.forward_error(x) < 0.005);
  one.run(x, drawn({21, 48}, 2));
  one.update();
  CHECK(one.forward_error(x) > 0.02);
  CHECK(one.forward_error(x.mul(100)) > 0.5);

  one.run(x.mul(100), drawn({21, 48}, 2));
  CHECK(one.forward_error(x.mul(100)) > 0.5);  // scales hold until the step ends
  one.update();
  CHECK(one.forward_error(x.mul(100)) < 0.06);
}

TEST_CASE("an amax history holds each step's maximum, and nothing from evaluations or skips") {
  OneLinear one("amax_history = 2");
  const auto holds = [&](const std::vector<float>& expected) {
    return one.history.value.flatten().equal(at::tensor(expected));
  };
  one.run(filled(16, -4), filled(48, 0.5));
  one.run(filled(16, 2), filled(48, -8));
  one.run(filled(16, 64));
  one.update();
  CHECK(holds({4, 0, 8, 0}));

  one.run(filled(16, std::numeric_limits<double>::quiet_NaN()), filled(48, 32));
  one.update({.skip = true});
  CHECK(holds({4, 0, 8, 0}));

  one.run(filled(16, 1), filled(48, 2));
  one.update();
  CHECK(holds({1, 4, 2, 8}));
  one.run(filled(16, std::numeric_limits<double>::infinity()), filled(48, 3));
  one.update();
  CHECK(holds({0, 1, 3, 2}));
}

TEST_CASE("fp8.communication sends a quarter of the bytes, and an outlier harms only its row") {
  const ModelSpec model = describe(small_llama + "[fp8]\ncommunication = true");
  const at::Tensor hidden = drawn({512, 256}, 1);
  hidden[0][0] = 1e7;
  Values values;
  values.set("hidden", hidden, true);
  values.set("lengths", at::tensor({512}, at::kLong));
  const auto wire_bytes = [](const Values& sent) {
    const Packed packed = pack({.values = sent});
    size_t bytes = packed.head.size();
    for (const auto& body : packed.bodies) bytes += body.size();
    return static_cast<double>(bytes);
  };

  for (const bool backward : {false, true}) {
    const Values sent = compress(values, backward, model);
    CHECK(wire_bytes(sent) / wire_bytes(values) < 0.252);
    CHECK((sent.at("hidden").scalar_type() == (backward ? at::kFloat8_e5m2 : at::kFloat8_e4m3fn)));
    const Values arrived = expand(sent, model);
    CHECK(std::distance(arrived.begin(), arrived.end()) == 2);
    CHECK(arrived.find("hidden")->carries_gradient);
    CHECK(relative_error(arrived.at("hidden").slice(0, 1), hidden.slice(0, 1)) <
          (backward ? 0.06 : 0.03));
  }
}

}  // namespace
}  // namespace actorpp::testing
