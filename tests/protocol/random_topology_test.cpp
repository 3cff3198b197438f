#include <doctest/doctest.h>

#include <cstdlib>

#include "tests/protocol/toy_job.hpp"

namespace actorpp::testing {
namespace {

/// ACTORPP_SEED=N runs the one seed that a failure printed.
template <class Check>
void for_each_seed(int seeds, const Check& check) {
  const char* only = std::getenv("ACTORPP_SEED");
  const int first = only != nullptr ? std::stoi(only) : 0;
  for (int seed = first; seed < (only != nullptr ? first + 1 : seeds); ++seed) {
    INFO("ACTORPP_SEED=", seed);
    Dice dice(seed);
    REQUIRE_NOTHROW(check(dice));
  }
}

ToySetup random_setup(Dice& dice, const ModelSpec& model) {
  ToySetup setup;
  setup.topology.train = {
      .steps = dice.roll(1, 4), .batch_size = dice.roll(1, 12), .eval_every = dice.roll(0, 4)};
  setup.topology.optimizer.clip_norm = dice.one_in(3) ? 0 : dice.roll(50, 150);
  setup.topology.checkpoint = {.every = dice.roll(0, 4), .keep = dice.roll(1, 2)};
  setup.topology.checkpoint.snapshot_every = dice.roll(0, 2);
  const int stages = dice.roll(1, 5);
  setup.layout = random_layout(dice, model, stages, dice.one_in(16) ? 6 : dice.roll(1, 4));
  setup.job.eval_samples = dice.one_in(4) ? dice.roll(1, 7) : 0;
  setup.disturbance = {.seed = static_cast<uint64_t>(dice.roll(0, 1 << 30)),
                       .max_delay_seconds = dice.one_in(2) ? 50.0 : dice.roll(0, 3),
                       .reorder = !dice.one_in(4),
                       .blocking_sends = dice.one_in(2)};
  setup.random_moves = dice.one_in(2);
  setup.backend = static_cast<Backend>(dice.roll(0, 2));
  return setup;
}

ToyHistory unsplit_for(const ModelSpec& model, const ToySetup& setup) {
  return train_unsplit(model, setup.topology.train.steps, setup.topology.train.batch_size);
}

// The job checks order, queues, sums and weights as it goes.
TEST_CASE("random topologies train the unsplit model over delayed, reordered and blocking links") {
  for_each_seed(2000, [](Dice& dice) {
    const ModelSpec model = random_model(dice);
    const ToySetup setup = random_setup(dice, model);
    const ToyHistory unsplit = unsplit_for(model, setup);
    ToyDisk disk;
    ToyJob job(model, unsplit, setup, disk);
    job.run();

    const int64_t steps = setup.topology.train.steps;
    REQUIRE(job.replies.size() == setup.layout.ranks);
    CHECK(job.replies.front().step == steps);
    CHECK(events_of<StepEvent>(job.events).size() == steps);
    // A move that is chosen while the next step runs ahead follows that step.
    const int64_t moves = std::ssize(events_of<RebalanceEvent>(job.events));
    const int64_t chances = setup.random_moves ? steps - 1 : 0;
    CHECK(moves <= chances);
    CHECK(moves >= chances - job.steps_ahead);
    CHECK(events_of<EvalEvent>(job.events).empty() == (setup.job.eval_samples == 0));
    CHECK(disk.exported == unsplit.weights.back());
    CHECK(disk.checkpoints.contains(steps) == (setup.topology.checkpoint.every > 0));
  });
}

TEST_CASE("steps run ahead of the norm, and are abandoned where it calls for clipping") {
  int ahead = 0;
  int abandoned = 0;
  for_each_seed(400, [&](Dice& dice) {
    const ModelSpec model = random_model(dice);
    ToySetup setup = random_setup(dice, model);
    setup.layout.barrier = false;
    setup.random_moves = dice.one_in(4);
    setup.topology.train.steps = 9;
    setup.topology.train.eval_every = setup.topology.checkpoint.every = dice.one_in(4) ? 4 : 0;
    const ToyHistory unsplit = unsplit_for(model, setup);
    setup.topology.optimizer.clip_norm = unsplit.grad_norm[dice.roll(1, 9)];
    ToyDisk disk;
    ToyJob job(model, unsplit, setup, disk);
    job.run();
    CHECK(events_of<StepEvent>(job.events).size() == 9);
    CHECK(disk.exported == unsplit.weights.back());
    ahead += job.steps_ahead;
    abandoned += job.abandoned_steps;
  });
  CHECK(ahead > 100);
  CHECK(abandoned > 100);
}

TEST_CASE("while every step is clipped, no step runs ahead") {
  Dice dice(1);
  const ModelSpec model = random_model(dice);
  ToySetup setup = random_setup(dice, model);
  setup.layout.barrier = false;
  setup.topology.train.steps = 20;
  setup.topology.optimizer.clip_norm = 1e-3;
  const ToyHistory unsplit = unsplit_for(model, setup);
  ToyDisk disk;
  ToyJob job(model, unsplit, setup, disk);
  job.run();
  CHECK(job.steps_ahead + job.abandoned_steps == 0);
}

TEST_CASE("groups too large for one round train the unsplit model") {
  for_each_seed(40, [](Dice& dice) {
    ModelSpec model = random_model(dice);
    for (BucketSpec& bucket : model.buckets) bucket.elements += dice.roll(0, 90);
    ToySetup setup = random_setup(dice, model);
    const int stages = dice.roll(1, 2);
    setup.layout = random_layout(dice, model, stages, dice.roll(17, 70));
    const ToyHistory unsplit = unsplit_for(model, setup);
    ToyDisk disk;
    ToyJob job(model, unsplit, setup, disk);
    job.run();
    CHECK(disk.exported == unsplit.weights.back());
  });
}

TEST_CASE("neither split, schedule, ranks, moves nor arrival change the order of a sum") {
  for_each_seed(200, [](Dice& dice) {
    const ModelSpec model = random_model(dice);
    ToySetup setup = random_setup(dice, model);
    setup.backend = Backend::Messages;
    const ToyHistory unsplit = unsplit_for(model, setup);
    const Layout one_stage{
        .replicas = setup.layout.replicas,
        .zero = setup.layout.zero,
        .zero_group = setup.layout.zero_group,
        .schedule = make_schedule("gpipe", {.chunks = setup.layout.schedule.chunks}),
        .blocks = {model.blocks()}};
    const auto sum_orders = [&](const ToySetup& chosen) {
      ToyDisk disk;
      ToyJob job(model, unsplit, chosen, disk);
      job.run();
      return job.sum_orders;
    };
    CHECK(sum_orders(setup) == sum_orders({setup.topology, one_stage}));
  });
}

TEST_CASE("a signal at any moment stops the job at a whole step, with its checkpoint") {
  for_each_seed(200, [](Dice& dice) {
    const ModelSpec model = random_model(dice);
    ToySetup setup = random_setup(dice, model);
    setup.topology.checkpoint.every = dice.roll(1, 3);
    const ToyHistory unsplit = unsplit_for(model, setup);
    ToyDisk disk;
    ToyJob job(model, unsplit, setup, disk);
    for (int events = dice.roll(1, 200 * setup.layout.workers()); events > 0; --events) {
      job.advance();
    }
    job.interrupt();
    job.run();

    const int64_t step = events_of<EndEvent>(job.events).at(0).step;
    const bool finished = step == setup.topology.train.steps;
    CHECK(std::get<EndEvent>(job.replies.at(0).result).interrupted != finished);
    CHECK(events_of<StepEvent>(job.events).size() == step);
    if (step > 0) CHECK(disk.checkpoints.at(step).weights == unsplit.weights[step]);
  });
}

TEST_CASE("generation on any layout gives the unsplit model's tokens") {
  for_each_seed(100, [](Dice& dice) {
    const ModelSpec model = random_model(dice);
    ToySetup setup = random_setup(dice, model);
    const ToyHistory unsplit = unsplit_for(model, setup);
    std::vector<int64_t> tokens = {7};
    while (tokens.size() < 4) {
      const Numbers output = run_unsplit(model, unsplit.weights[0], samples_from(tokens.back(), 1));
      tokens.push_back(static_cast<int64_t>(toy_loss(output)));
    }
    setup.request = {.kind = protocol::Request::Kind::Generate,
                     .prompt = {7},
                     .sampling = {.max_new_tokens = 3}};
    ToyDisk disk;
    ToyJob job(model, unsplit, setup, disk);
    job.run();
    CHECK(job.replies.at(0).tokens == std::vector(tokens.begin() + 1, tokens.end()));
  });
}

}  // namespace
}  // namespace actorpp::testing
