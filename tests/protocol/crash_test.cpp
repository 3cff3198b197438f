#include <doctest/doctest.h>

#include <set>

#include "tests/protocol/toy_job.hpp"

namespace actorpp::testing {
namespace {

// A checkpoint and a move follow every step, and only one checkpoint is kept.
struct Crashes {
  Crashes(int seed, int steps, int stages, int replicas)
      : dice(seed), model(random_model(dice)), unsplit(train_unsplit(model, steps, batch_size)) {
    setup.topology.train = {.steps = steps, .batch_size = batch_size};
    setup.topology.checkpoint = {.every = 1, .keep = 1};
    setup.layout = random_layout(dice, model, stages, replicas);
    setup.disturbance = {static_cast<uint64_t>(seed), 5, true, seed % 3 == 0};
    setup.random_moves = true;
  }

  static int64_t newest_step(const ToyDisk& disk) {
    return std::max(disk.checkpoints.empty() ? 0 : disk.checkpoints.rbegin()->first,
                    disk.snapshot ? disk.snapshot->progress.step : 0);
  }

  void check_disk(const ToyDisk& disk) const {
    for (const auto& [step, checkpoint] : disk.checkpoints) {
      require(checkpoint.weights == unsplit.weights.at(step),
              "a checkpoint is whole, and its step's");
      require(
          checkpoint.progress.updates == step && checkpoint.progress.cursor == step * batch_size,
          "a checkpoint knows how far the run had come");
    }
    if (disk.exported) {
      require(disk.exported == unsplit.weights.back(), "the export is the last step's");
      require(newest_step(disk) == setup.topology.train.steps, "the last checkpoint comes first");
    }
  }

  void check_resuming_elsewhere(ToyDisk disk) {
    const int64_t steps_left = setup.topology.train.steps - newest_step(disk);
    ToySetup elsewhere = setup;
    const int stages = dice.roll(1, 3);
    elsewhere.layout = random_layout(dice, model, stages, dice.roll(1, 2));
    ToyJob job(model, unsplit, elsewhere, disk);
    job.run();
    CHECK(events_of<StepEvent>(job.events).size() == steps_left);
    CHECK(disk.exported.has_value());
    check_disk(disk);
  }

  static constexpr int64_t batch_size = 5;
  Dice dice;
  ModelSpec model;
  ToyHistory unsplit;
  ToySetup setup;
};

TEST_CASE("the whole job may crash after any event of a checkpoint or a move") {
  for (int seed = 0; seed < 20; ++seed) {
    INFO("seed ", seed);
    Crashes crashes(seed, 4, 2 + seed % 3, 1 + seed % 2);
    ToyDisk disk;
    ToyJob job(crashes.model, crashes.unsplit, crashes.setup, disk);
    // A crash leaves only the disk, so one restart stands for all crashes that leave it the same.
    std::set<std::tuple<int64_t, size_t, size_t, bool>> restarted;
    const auto crash_everywhere = [&] {
      for (int64_t newest = 0; job.advance(); newest = Crashes::newest_step(disk)) {
        require(Crashes::newest_step(disk) >= newest, "the newest checkpoint is never deleted");
        crashes.check_disk(disk);
        const std::tuple state(Crashes::newest_step(disk), disk.checkpoints.size(),
                               disk.parts.size(), disk.exported.has_value());
        if (restarted.insert(state).second) crashes.check_resuming_elsewhere(disk);
      }
    };
    REQUIRE_NOTHROW(crash_everywhere());
    CHECK(events_of<RebalanceEvent>(job.events).size() == 3);
    CHECK(events_of<CheckpointEvent>(job.events).size() == 4);
  }
}

TEST_CASE("with a snapshot after every step, a crash after any event loses at most two steps") {
  for (int seed = 0; seed < 30; ++seed) {
    INFO("seed ", seed);
    Crashes crashes(seed, 7, 2 + seed % 3, 1 + seed % 2);
    crashes.setup.topology.checkpoint = {.every = 5, .keep = 1};
    crashes.setup.topology.checkpoint.snapshot_every = 1;
    crashes.setup.topology.optimizer.clip_norm = seed % 2 == 0 ? 0 : crashes.unsplit.grad_norm[3];
    crashes.setup.random_moves = seed % 5 == 0;
    ToyDisk disk;
    ToyJob job(crashes.model, crashes.unsplit, crashes.setup, disk);
    std::set<int64_t> restarted;
    const auto crash_everywhere = [&] {
      while (job.advance()) {
        const int64_t kept = Crashes::newest_step(disk);
        require(std::ssize(events_of<StepEvent>(job.events)) - kept <= 2, "two steps at most");
        if (restarted.insert(kept).second) crashes.check_resuming_elsewhere(disk);
      }
    };
    REQUIRE_NOTHROW(crash_everywhere());
    CHECK(restarted.size() >= 6);
  }
}

TEST_CASE("one rank may die after any event, while the others go on") {
  for (int seed = 0; seed < 3; ++seed) {
    Crashes crashes(seed, 2, 2, 1 + seed % 2);
    crashes.setup.layout.ranks = 2;
    crashes.setup.layout.schedule = make_schedule(seed == 0 ? "zbv" : "1f1b", {.stages = 2});
    crashes.setup.layout.blocks =
        random_split(crashes.dice, crashes.model.blocks(), crashes.setup.layout.schedule.pieces());
    std::set<int64_t> restarted;
    const auto ends_before_death = [&](int rank, int events) {
      ToyDisk disk;
      ToyJob job(crashes.model, crashes.unsplit, crashes.setup, disk);
      while (events > 0 && job.advance()) --events;
      job.kill(rank);
      job.run();
      crashes.check_disk(disk);
      if (restarted.insert(Crashes::newest_step(disk)).second) {
        crashes.check_resuming_elsewhere(disk);
      }
      return events > 0;
    };
    for (const int rank : {0, 1}) {
      for (int events = 0, ended = 0; ended == 0; ++events) {
        INFO("seed ", seed, ", rank ", rank, ", after ", events, " events");
        REQUIRE_NOTHROW(ended = ends_before_death(rank, events) ? 1 : 0);
      }
    }
    CHECK(restarted == std::set<int64_t>{0, 1, 2});
  }
}

}  // namespace
}  // namespace actorpp::testing
