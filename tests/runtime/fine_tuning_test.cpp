#include <ATen/ops/arange.h>

#include <map>

#include "tests/runtime/tiny.hpp"
#include "tests/support/tensor_test.hpp"

namespace actorpp::testing {

TEST_SUITE_BEGIN("runtime" * doctest::skip(on_another_transport()));

TEST_CASE("an objective of one's own that is the cross-entropy trains as the built-in one") {
  const Objective own{[](const Completions& completions) -> Objective::Sums {
                        return {completions.log_probs.sum().neg(), {completions.mask.sum()}};
                      },
                      {"share"},
                      /*uses_reference=*/false,
                      Objective::Mean::OverTokens};
  Runtime plain(tiny(), MPI_COMM_WORLD);
  const StepEvent expected = plain.step();
  for (const Settings& layout :
       {Settings{},
        {"parallel.replicas=1", "parallel.tensor=2"},
        {"parallel.replicas=1", "parallel.sequence=2", "parallel.sequence_mode=ring_attn"}}) {
    Runtime runtime(tiny(layout), MPI_COMM_WORLD, {.objective = own});
    const StepEvent step = runtime.step();
    CHECK(step.loss == doctest::Approx(expected.loss));
    REQUIRE(step.metrics.size() == 1);
    CHECK(step.metrics[0].name == "share");
    CHECK(step.metrics[0].value == 1);
    CHECK(weights_of(runtime).allclose(weights_of(plain), 1e-4, 1e-6));
  }
}

TEST_CASE("an objective of one's own gets pairs and their reference") {
  const auto drift = [](const Completions& completions) -> Objective::Sums {
    const at::Tensor ratios = completions.log_probs.sum(1).sub(completions.reference).view({-1, 2});
    return {ratios.select(1, 0).sub(ratios.select(1, 1)).sub(1).square().sum(),
            {ratios.abs().sum()}};
  };
  Runtime runtime(tiny({"train.objective=dpo", "train.steps=2"}), MPI_COMM_WORLD,
                  {.objective = Objective{drift, {"drift"}, /*uses_reference=*/true}});
  const StepEvent first = runtime.step();
  CHECK(first.loss == doctest::Approx(1).epsilon(1e-4));
  CHECK(first.metrics.at(0).value < 1e-4);
  CHECK(first.input_tokens == 6 * 2 * 8);
  CHECK(runtime.step().metrics.at(0).value > 1e-2);
  CHECK(has(thrown<InputError>([&] { runtime.step(); }), "train.steps"));
  const Batch batch = {{"input_ids", at::arange(8).view({2, 4})}};
  CHECK(has(thrown<InputError>([&] { runtime.evaluate(batch); }), "takes no batch"));
}

TEST_CASE("an objective that cannot work is refused") {
  const auto start = [](Objective objective) {
    Runtime(tiny(), MPI_COMM_WORLD, {.objective = std::move(objective)}).step();
  };
  const auto detached = [](const Completions& each) { return Objective::Sums{each.mask.sum()}; };
  CHECK(has(thrown<InputError>([&] { start({}); }), "Objective::sums"));
  CHECK(has(thrown<InputError>([&] { start({detached, {"loss"}}); }), "Objective::metrics"));
  CHECK(has(thrown<RunError>([&] { start({detached}); }), "does not depend"));
}

TEST_CASE("an optimizer of one's own gets each group's rate and decay, and no frozen parameter") {
  Topology topology = tiny({"optimizer.weight_decay=0.25"});
  topology.optimizer.groups = {{.match = "*.mlp.*", .frozen = true},
                               {.match = "*norm*", .lr_scale = 3, .weight_decay = 0.5}};
  const Optimizer shrink{.update = [](const ParameterUpdate& each) {
    each.weight.mul_(1 - each.lr * each.weight_decay);
  }};
  Runtime runtime(topology, MPI_COMM_WORLD, {.optimizer = shrink});
  const std::map<std::string, double> factors = {{"model.layers.1.mlp.up_proj.weight", 1},
                                                 {"model.norm.weight", 0.85},
                                                 {"model.layers.3.self_attn.o_proj.weight", 0.975}};
  std::map<std::string, at::Tensor> before;
  for (const auto& [name, factor] : factors) before[name] = runtime.parameter(name);
  runtime.step();
  for (const auto& entry : factors)
    CHECK(runtime.parameter(entry.first).allclose(before[entry.first].mul(entry.second)));
}

TEST_CASE("a quantized weight reads the same under every layout") {
  const auto weights_under = [](Settings settings) {
    settings.insert(settings.end(), {"model.lora.rank=2", "model.quantize=nf4"});
    Runtime runtime(tiny(settings), MPI_COMM_WORLD);
    return runtime.parameter("model.layers.2.mlp.down_proj.weight");
  };
  const at::Tensor whole = weights_under({});
  const at::Tensor block = std::get<0>(whole.flatten().narrow(0, 0, 64).sort());
  CHECK(block.diff().count_nonzero().item<int64_t>() < 16);
  CHECK(whole.std().item<double>() == doctest::Approx(0.02).epsilon(0.003));
  CHECK(weights_under({"parallel.zero=3"}).equal(whole));
  CHECK(weights_under({"parallel.replicas=1", "parallel.tensor=2"}).equal(whole));
}

TEST_CASE("tokens and text come while they are generated") {
  Runtime runtime(tiny(), MPI_COMM_WORLD);
  std::vector<int64_t> tokens;
  std::vector<size_t> tokens_at_each_part;
  std::string text;
  runtime.on_token([&](int64_t token) { tokens.push_back(token); });
  runtime.on_text([&](const std::string& more) {
    text += more;
    tokens_at_each_part.push_back(tokens.size());
  });
  const Generation generation = runtime.generate("a", {.temperature = 1, .max_new_tokens = 40});
  CHECK(tokens == generation.token_ids);
  CHECK(text == (runtime.rank() == 0 ? generation.text : ""));
  if (runtime.rank() == 0) CHECK(tokens_at_each_part.at(2) < tokens.size());
}

TEST_SUITE_END();

}  // namespace actorpp::testing
