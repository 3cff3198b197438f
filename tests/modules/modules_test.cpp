// Whole runs are in this one file, since torch::nn's headers are slow to compile.
#define DOCTEST_CONFIG_IMPLEMENT
#include <ATen/CPUGeneratorImpl.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <atomic>
#include <mutex>
#include <random>
#include <set>
#include <thread>

#include "actorpp/mpi.hpp"
#include "examples/check/plain.hpp"
#include "modules/bind.hpp"
#include "tests/modules/awkward_model.hpp"
#include "tests/modules/mixed_precision.hpp"
#include "tests/modules/stock_model.hpp"
#include "tests/support/scratch.hpp"
#include "tests/support/tensor_test.hpp"

using namespace actorpp;
using namespace actorpp::testing;
namespace nn = torch::nn;

namespace {

using Settings = std::vector<std::string>;

Topology topology_with(const Settings& settings) {
  return Topology::parse(R"(
    data.shuffle = false
    train = { batch_size = 8, threads = 1 }
    optimizer = { name = "sgd", lr = 0.1, momentum = 0.5, clip_norm = 0 })",
                         "modules.toml", settings);
}

Settings operator+(Settings settings, const Settings& more) {
  settings.insert(settings.end(), more.begin(), more.end());
  return settings;
}

/// fp16's loss scale starts low, since plain LibTorch would not skip a step that overflows.
Settings in_precision(const std::string& precision) {
  const Settings settings = {"train.precision=" + precision};
  return precision == "fp16" ? settings + Settings{"train.loss_scale=64"} : settings;
}

/// Weights and buffers after `steps` steps in all.
at::Tensor trained(const Model& model, const Settings& settings, int steps,
                   const RuntimeOptions& options = {}) {
  Runtime runtime(topology_with(settings), model, awkward_data(), options);
  while (runtime.steps_taken() < steps) runtime.step();
  if (runtime.topology().origins.contains("output.dir")) runtime.save();
  std::vector<at::Tensor> all;
  for (const std::string& name :
       runtime.parameter_names() + Settings{"norm.running_var", "norm.num_batches_tracked"}) {
    all.push_back(runtime.parameter(name).flatten());
  }
  return at::cat(all);
}

Model linear_model() {
  return {
      .layers = {{"a", [] { return nn::Linear(3, 3); }}, {"b", [] { return nn::Linear(3, 1); }}},
      .loss = [](const Values& values) { return values.at("x").square().mean(); }};
}

Data linear_data() { return {.train = DataSource({{"x", at::arange(30.0).view({10, 3}) / 30}})}; }

}  // namespace

TEST_CASE("random layouts train what plain LibTorch trains") {
  int ranks = 0;
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  const char* wanted = std::getenv("ACTORPP_TEST_LAYOUTS");
  const int layouts = wanted != nullptr ? std::stoi(wanted) : 50 / ranks;
  for (int seed = 1000 * ranks; seed < 1000 * ranks + layouts; ++seed) {
    std::mt19937 bits(seed);
    const auto among = [&]<class T>(std::initializer_list<T> choices) {
      return choices.begin()[bits() % choices.size()];
    };
    const int stages = among({1, 2, 3, 4});
    const int replicas = among({1, 2, 3});
    Settings settings = {
        fmt::format("pipeline.stages={}", stages),
        fmt::format("parallel.replicas={}", stages * replicas % ranks == 0 ? replicas : ranks),
        fmt::format("pipeline.schedule={}",
                    among({"gpipe", "1f1b", "interleaved", "zb-h1", "zb-h2", "zbv", "auto"})),
        fmt::format("pipeline.chunks={}", among({1, 2, 3, 5})),
        fmt::format("pipeline.layers={}", among({"auto", "even"})),
        fmt::format("pipeline.recompute={}", among({false, true})),
        fmt::format("parallel.zero={}", among({0, 1, 2, 3})),
        fmt::format("parallel.offload={}", among({"none", "none", "optimizer", "all"})),
        fmt::format("train.batch_size={}", among({2, 7, 12})),
        fmt::format("train.seed={}", seed)};
    settings = settings + in_precision(among({"fp32", "fp32", "fp32", "bf16", "fp16"}));
    const std::string layout = fmt::to_string(fmt::join(settings, " "));
    CAPTURE(layout);
    const Model model = awkward_model();
    Runtime runtime(topology_with(settings), model, awkward_data(), MPI_COMM_WORLD);
    for (int step = 0; step < 3; ++step) {
      runtime.step();
      if (step == 1) runtime.evaluate();
    }
    check_training(runtime, model, awkward_data());
  }
}

TEST_CASE("torch::nn's convolutions, norms, attention and LSTM train in every precision") {
  for (const std::string precision : {"fp32", "bf16", "fp16"}) {
    for (const std::string zero : {"0", "3"}) {
      CAPTURE(precision);
      CAPTURE(zero);
      const Settings layout = {"pipeline.stages=2", "pipeline.schedule=zb-h1", "pipeline.chunks=2",
                               "parallel.zero=" + zero};
      Runtime runtime(topology_with(layout + in_precision(precision)), stock_model(), stock_data());
      runtime.step();
      CHECK(std::isfinite(runtime.evaluate().loss));
      runtime.step();
      check_training(runtime, stock_model(), stock_data());
    }
  }
}

TEST_CASE("in 16 bits, products are narrow, and data, vectors, buffers and the loss are fp32") {
  for (const auto& [precision, narrow] : {std::pair{"bf16", "BFloat16"}, {"fp16", "Half"}}) {
    std::set<std::string> seen;
    const auto note = [&](const std::vector<at::Tensor>& tensors) {
      Settings types;
      for (const at::Tensor& each : tensors) types.emplace_back(c10::toString(each.scalar_type()));
      seen.insert(fmt::to_string(fmt::join(types, " ")));
    };
    const auto make = [] {
      nn::Linear linear(3, 3);
      linear->register_buffer("state", at::ones({2, 2}));
      return linear;
    };
    const auto forward = [&](auto& linear, Values& values) {
      const at::Tensor x = values.at("x");
      values.set("x", linear(x).mm(at::eye(3, linear->bias.options())));
      note({linear->weight, values.at("x"), x, linear->bias, linear->buffers()[0], values.at("n")});
    };
    const auto score = [&](const Values& values) {
      const at::Tensor x = values.at("x");
      note({x, x.mm(x.t()), values.at("n")});
      return x.sum();
    };
    const Model model{.layers = {{"a", make, forward}}, .loss = score, .correct = score};
    const DataSource source({{"x", at::ones({8, 3})}, {"n", at::arange(8)}});
    Runtime runtime(topology_with(in_precision(precision)), model, {source, source});
    runtime.step();
    runtime.evaluate();
    CHECK(seen == std::set<std::string>{fmt::format("{0} {0} Float Float Float Long", narrow),
                                        "Float Float Long"});
    CHECK_FALSE(at::autocast::is_autocast_enabled(at::kCPU));
  }
}

TEST_CASE("in bf16, gradients and updates that it would round away add up in fp32") {
  Model model = linear_model();
  model.layers = {{"a", [] { return nn::Linear(1, 1); }}};
  model.weights["a.weight"] = at::ones({1, 1});
  model.loss = [](const Values& values) { return values.at("x").mean(); };
  // The microbatches' gradients are 64 and three times 1/8, and bf16's next number is 64.5.
  const Data data{.train =
                      DataSource({{"x", at::tensor({256.0F, 0.5F, 0.5F, 0.5F}).view({4, 1})}})};
  for (const std::string schedule : {"1f1b", "zb-h1"}) {
    Runtime runtime(
        topology_with({"train.precision=bf16", "train.batch_size=4", "optimizer.lr=1e-6",
                       "pipeline.chunks=4", "pipeline.schedule=" + schedule}),
        model, data);
    runtime.backward();
    CHECK(runtime.gradient("a.weight").item<double>() == 64.375);
    runtime.update();
    CHECK(1 - runtime.parameter("a.weight").item<double>() ==
          doctest::Approx(64.375e-6).epsilon(0.01).scale(0));
  }
}

TEST_CASE("an overflow in fp16 skips the step, and leaves weights and buffers as they were") {
  Model model = linear_model();
  model.layers.insert(model.layers.begin() + 1, {"norm", [] { return nn::BatchNorm1d(3); }});
  const Batch batch = {{"x", at::arange(24.0).sin().view({8, 3})}};
  const Settings common = {"train.precision=fp16", "pipeline.stages=2", "pipeline.chunks=2",
                           "parallel.replicas=2", "pipeline.schedule=zb-h1"};
  const auto state = [](Runtime& runtime) {
    std::vector<at::Tensor> all;
    for (const std::string& name : runtime.parameter_names() + runtime.buffer_names()) {
      all.push_back(runtime.parameter(name).flatten());
    }
    return at::cat(all);
  };
  Runtime runtime(topology_with(common + Settings{"train.loss_scale=4194304"}), model,
                  linear_data());
  const at::Tensor start = state(runtime);
  // Activations overflow first, which makes the batch's statistics NaN. Then gradients do.
  CHECK(runtime.step({{"x", batch.at("x") * 1e6}}).skipped);
  StepEvent step = runtime.step(batch);
  CHECK(std::isfinite(step.loss));
  CHECK_FALSE(std::isfinite(step.grad_norm));
  for (; step.skipped; step = runtime.step(batch)) REQUIRE(state(runtime).equal(start));

  const std::string scale = fmt::format("train.loss_scale={}", step.loss_scale.value_or(0));
  Runtime spared(topology_with(common + Settings{scale}), model, linear_data());
  CHECK(spared.step(batch).grad_norm == step.grad_norm);
  CHECK(state(runtime).equal(state(spared)));
  CHECK_FALSE(state(runtime).equal(start));
}

TEST_CASE("B and W run on the thread of their forward") {
  std::atomic<int> here = 0;
  std::atomic<int> elsewhere = 0;
  Model model = linear_model();
  model.layers[1] = {
      "b", [] { return nn::Linear(3, 1); },
      [&](auto& linear, Values& values) {
        const at::Tensor weight = linear->weight * 2;
        values.set("x", at::linear(values.at("x"), weight));
        for (const at::Tensor& each : {weight, values.at("x")}) {
          each.register_hook([&, id = std::this_thread::get_id()](const at::Tensor&) {
            ++(id == std::this_thread::get_id() ? here : elsewhere);
          });
        }
      }};
  Runtime runtime(topology_with({"pipeline.schedule=zb-h1", "pipeline.chunks=2"}), model,
                  linear_data());
  here = 0;
  runtime.step();
  CHECK(here == 4);
  CHECK(elsewhere == 0);
}

// main has seeded LibTorch, and run a backward.
TEST_CASE("a program that has used LibTorch before its Runtime still gets the GPUs") {
  const char* device = std::getenv("TEST_DEVICE");
  Runtime runtime(topology_with({}), linear_model(), linear_data());
  CHECK(std::isfinite(runtime.step().loss));
  if (device != nullptr) CHECK(runtime.topology().pipeline.device == device);
}

TEST_CASE("the check against plain LibTorch notices a rate that is 1% off") {
  Runtime runtime(topology_with({}), linear_model(), linear_data());
  runtime.step();
  CHECK_THROWS(check_against_plain_libtorch(runtime, linear_model(), linear_data(),
                                            [](int64_t) { return 0.101; }));
}

TEST_CASE("with dropout and buffers, stages, recomputing, moving and resuming change no bit") {
  const Model model = awkward_model(0.5);
  Settings common = {"pipeline.chunks=2", "parallel.replicas=2", "data.shuffle=true"};
  SUBCASE("fp32") {}
  SUBCASE("bf16") { common = common + in_precision("bf16"); }
  SUBCASE("a split backward") { common.emplace_back("pipeline.schedule=zb-h1"); }
  SUBCASE("a split backward in fp16 with ZeRO 3") {
    common = common + in_precision("fp16") + Settings{"pipeline.schedule=zb-h1", "parallel.zero=3"};
  }
  const at::Tensor expected = trained(model, common, 4);
  CHECK_FALSE(trained(awkward_model(), common, 4).allclose(expected));

  const Settings staged = common + Settings{"pipeline.stages=3", "pipeline.recompute=true"};
  CHECK(trained(model, staged + Settings{"pipeline.schedule=zb-h1"}, 4).equal(expected));

  int moves = 0;
  const RuntimeOptions moving{.rebalancer = [&](const auto&, const StepEvent& step) {
    ++moves;
    return step.step % 2 == 0 ? std::vector{7, 1, 1} : std::vector{0, 2, 7};
  }};
  CHECK(trained(model, staged, 4, moving).equal(expected));
  CHECK(moves >= 3);

  const Scratch scratch;
  const Settings folder = {"output.dir=" + (scratch.path() / "run").string()};
  CHECK_FALSE(trained(model, staged + folder, 2).equal(expected));
  CHECK(trained(model, common + folder, 4).equal(expected));
}

TEST_CASE(
    "each step, microbatch and layer draws its own numbers, and the client's are left alone") {
  std::mutex mutex;
  std::multiset<double> drawn;
  Model model = linear_model();
  for (const char* name : {"c", "d"}) {
    model.layers.emplace_back(name, [&](Values&) {
      const std::scoped_lock lock(mutex);
      drawn.insert(at::rand({}, at::kDouble).item<double>());
    });
  }
  const at::Tensor before = at::detail::getDefaultCPUGenerator().get_state();
  Runtime runtime(topology_with({"pipeline.chunks=2", "parallel.replicas=2"}), model,
                  linear_data());
  drawn.clear();
  runtime.step();
  runtime.step();
  CHECK(drawn.size() == 16);
  CHECK(std::set(drawn.begin(), drawn.end()).size() == 16);
  CHECK(at::detail::getDefaultCPUGenerator().get_state().equal(before));
}

TEST_CASE("an evaluation has no dropout, and scores each sample once") {
  const auto evaluation = [](double dropout, const Settings& settings) {
    return Runtime(topology_with(settings), awkward_model(dropout), awkward_data()).evaluate();
  };
  const EvalEvent whole = evaluation(0, {"pipeline.chunks=1"});
  const EvalEvent divided = evaluation(0.5, {"pipeline.stages=2", "parallel.replicas=3"});
  CHECK(whole.tokens == 10);
  CHECK(divided.tokens == 10);
  CHECK(divided.loss == doctest::Approx(whole.loss));
  CHECK(divided.accuracy == whole.accuracy);

  Model model = linear_model();
  const Data data{.eval = DataSource({{"x", at::ones({10, 3})}, {"n", at::arange(10)}})};
  CHECK(std::isnan(Runtime(topology_with({}), model, data).evaluate().accuracy));
  model.correct = [](const Values& values) { return values.at("n").lt(3).sum(); };
  CHECK(Runtime(topology_with({}), model, data).evaluate().accuracy == doctest::Approx(0.3));
}

TEST_CASE("weights start from the seed, or from the user's tensors") {
  Model model = linear_model();
  model.layers[1] = {"b", [] { return nn::Linear(3, 3); }};
  const auto start = [&](const Settings& settings, const std::string& name) {
    const c10::InferenceMode clients_mode;
    return Runtime(topology_with(settings), model, linear_data()).parameter(name);
  };
  CHECK_FALSE(start({}, "a.weight").equal(start({}, "b.weight")));
  CHECK_FALSE(start({}, "a.weight").equal(start({"train.seed=1"}, "a.weight")));

  const nn::Linear loaded(3, 3);
  model.weights["b.weight"] = loaded->weight;
  CHECK(start({"pipeline.stages=2"}, "b.weight").equal(loaded->weight));
}

TEST_CASE("one layer exists at a time while a model is described") {
  struct Counted : nn::LinearImpl {
    explicit Counted(std::shared_ptr<int> token) : nn::LinearImpl(3, 3), token(std::move(token)) {}
    std::shared_ptr<int> token;
  };
  const auto token = std::make_shared<int>();
  long most = 0;
  Model model = linear_model();
  model.layers.clear();
  for (const char* name : {"a", "b", "c"}) {
    model.layers.emplace_back(name, [&] {
      most = std::max(most, token.use_count());
      return std::make_shared<Counted>(token);
    });
  }
  const BoundModel bound = bind_model(model, topology_with({}), linear_data());
  CHECK(most == 1);
  CHECK(bound.spec.layers[2].load.forward_flops == 2 * 3 * 3);
  CHECK(bound.spec.layers[2].load.saved_bytes == 3 * sizeof(float));
  CHECK(bound.digest != bind_model(model, topology_with({"train.seed=1"}), linear_data()).digest);
}

TEST_CASE("shuffled data gives each sample once an epoch") {
  const Data data{.train = DataSource({{"n", at::arange(10)}})};
  const auto samples = bind_data({}, topology_with({"data.shuffle=true"}), data, DataUse::Train);
  const at::Tensor epochs = samples->microbatch({0, 20}).at("user.n").view({2, 10});
  CHECK(std::get<0>(epochs.sort(1)).equal(at::arange(10).expand({2, 10})));
  CHECK_FALSE(epochs[0].equal(epochs[1]));
}

TEST_CASE("a bad model gets an error that says what to change") {
  Model model = linear_model();
  Settings settings;
  const auto refused = [&](std::string_view part) {
    const std::string text =
        refusal([&] { Runtime(topology_with(settings), model, linear_data()).step(); });
    CAPTURE(text);
    CHECK(text.find(part) != std::string::npos);
    model = linear_model();
    settings.clear();
  };
  const auto with_buffer = [](const at::Tensor& buffer) {
    return Layer("c", [buffer] {
      nn::Identity module;
      module->register_buffer("state", buffer.clone());
      return module;
    });
  };

  model.layers.clear();
  refused("Model::layers: is empty");
  model.loss = nullptr;
  refused("Model::loss: is empty");
  model.layers.push_back(model.layers[0]);
  refused("two are named \"a\"");
  model.loss = [](const Values& values) { return values.at("x"); };
  refused("Model::loss: gave a tensor of shape [2, 1]");
  model.loss = [](const Values& values) { return values.at("x").sum().detach(); };
  refused("Model::loss: depends on no trained parameter");
  model.layers.emplace_back("c", [](Values& values) { values.at("skip"); });
  refused("layer \"c\": no value is named skip; it was given x");
  model.layers.emplace_back("c", [] { return nn::Linear(5, 1); });
  refused("layer \"c\": mat1 and mat2 shapes cannot be multiplied");
  model.tied = {{"b.weight", "a.weight"}};
  refused("b.weight has shape [1, 3] and a.weight has [3, 3]");
  model.tied = {{"b.weight", "a.weigth"}};
  refused("did you mean \"a.weight\"?");
  model.weights["a.bias"] = at::ones({4});
  refused("a.bias has shape [4], and its layer needs [3]");
  nn::Linear shared(3, 3);
  model.layers[0] = {"a", [&] { return shared; }};
  refused("a.weight: outlives its module");
  std::atomic<int> made = 0;
  model.layers[0] = {"a", [&] {
                       nn::Linear linear(3, 3);
                       linear->bias.detach().fill_(++made);
                       return linear;
                     }};
  refused("a.bias: differs each time");
  model.layers.push_back(with_buffer(at::ones({1}, at::kDouble)));
  refused("c.state: has type Double");
  model.layers.push_back(with_buffer(at::full({1}, 16'777'217, at::kLong)));
  refused("would not be stored exactly");
  settings = {"train.precision=fp8"};
  refused(R"(train.precision: "fp8" is only for the built-in models; use "bf16")");
  settings = {"model.lora.rank=2"};
  refused("model.lora: is only for the built-in models");

  const Scratch scratch;
  const Settings folder = {"output.dir=" + (scratch.path() / "run").string()};
  {
    Runtime first(topology_with(folder), model, linear_data());
    first.step();
    first.save();
  }
  settings = folder;
  model.layers[1] = {"b", [] { return nn::Linear(3, 2); }};
  refused("holds another model's run");

  CHECK(refusal([] {
          DataSource({{"x", at::ones({3})}, {"y", at::ones({4})}});
        }).starts_with("DataSource: \"x\" has 3 samples and \"y\" has 4"));
}

TEST_CASE("what goes wrong only in a later step reaches the caller") {
  Model model = linear_model();
  std::string expected;
  SUBCASE("an input that is overwritten unforeseen") {
    model.layers.insert(model.layers.begin(), {"late", [](Values& values) {
                                                 if (values.at("x").max().item<double>() > 0.5)
                                                   values.at("x").zero_();
                                               }});
    expected = "layer \"late\": changed \"x\" in place";
  }
  SUBCASE("a counter that outgrows its storage") {
    model.layers.emplace_back(
        "count",
        [] {
          nn::Identity module;
          module->register_buffer("calls", at::full({}, 16'777'215, at::kLong));
          return module;
        },
        [](auto& module, Values&) { module->buffers().front().add_(1); });
    expected = "buffer count.calls is beyond 16777216";
  }
  Runtime runtime(topology_with({}), model, linear_data());
  CHECK_THROWS_WITH_AS(runtime.step(), doctest::Contains(expected.c_str()), RunError);
}

TEST_CASE("the loss is a mean over what the source drew at random for each microbatch") {
  Model model = linear_model();
  model.count = [](const Batch& batch) { return batch.at("weight").sum().item<int64_t>(); };
  model.loss = [](const Values& values) {
    return (values.at("x") * values.at("weight")).sum() / values.at("weight").sum();
  };
  const Data data{.train = DataSource(8, [](const at::Tensor& indices) -> Batch {
                    return {{"x", at::rand({indices.size(0), 3})},
                            {"weight", at::randint(1, 1000, {indices.size(0), 1})}};
                  })};
  Runtime runtime(topology_with({"pipeline.chunks=2", "parallel.replicas=2"}), model, data);
  runtime.backward();
  // Whatever the weights, their mean moves with the last bias one for one.
  CHECK(runtime.gradient("b.bias").item<double>() == doctest::Approx(1));
}

// NOLINTNEXTLINE(bugprone-exception-escape): an exception here fails the tests, as it should
int main(int count, char** arguments) {
  int provided = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &provided);
  at::manual_seed(1);
  at::ones({1}).requires_grad_().square().sum().backward();
  const int status = doctest::Context(count, arguments).run();
  MPI_Finalize();
  return status;
}
