#include <doctest/doctest.h>
#include <malloc.h>

#include <algorithm>

#include "tests/protocol/toy_job.hpp"

namespace actorpp::testing {
namespace {

/// The most that any rank but the first has had, and the first's for each worker.
struct RankCosts {
  ToyTraffic other;
  ToyTraffic first_by_worker;
  int64_t heap_bytes_by_worker = 0;
};

int64_t heap_bytes() {
  const struct mallinfo2 heap = mallinfo2();
  return static_cast<int64_t>(heap.uordblks + heap.hblkhd);
}

/// Four stages, with tied ends and a rank for each worker. A rank dies after the second step's
/// checkpoint, and a new job goes on from that.
RankCosts costs_of_broken_run(int workers, int zero) {
  ModelSpec model;
  model.layers = {{.kind = LayerKind::Embedding, .buckets = {0}},
                  {.buckets = {1}},
                  {.buckets = {2}},
                  {.kind = LayerKind::Head, .buckets = {0}}};
  model.buckets = {{.layers = {0, 3}, .elements = 40},
                   {.layers = {1}, .elements = 40},
                   {.layers = {2}, .elements = 40}};
  ToySetup setup{.layout = {.ranks = workers,
                            .replicas = workers / 4,
                            .zero = zero,
                            .schedule = make_schedule("1f1b", {.stages = 4, .chunks = 1}),
                            .blocks = {0, 1, 1, 0}},
                 .counts_traffic = true};
  setup.topology.train = {.steps = 3, .batch_size = 64};
  setup.topology.checkpoint = {.every = 2, .keep = 1};
  const ToyHistory unsplit = train_unsplit(model, 3, 64);

  RankCosts costs;
  const auto count = [&](const ToyJob& job) {
    ToyTraffic most;
    for (const auto& [rank, traffic] : job.traffic) {
      if (rank == 0) continue;
      most = {std::max(most.messages, traffic.messages), std::max(most.bytes, traffic.bytes)};
    }
    costs.other = most;
    costs.first_by_worker = {job.traffic.at(0).messages / workers,
                             job.traffic.at(0).bytes / workers};
  };
  ToyDisk disk;
  {
    const int64_t heap_before = heap_bytes();
    ToyJob job(model, unsplit, setup, disk);
    while (disk.checkpoints.empty()) require(job.advance(), "the job saves");
    costs.heap_bytes_by_worker = (heap_bytes() - heap_before) / workers;
    job.kill(workers / 2);
    job.run();
    CHECK(job.replies.empty());
    CHECK(disk.checkpoints.rbegin()->first == 2);
  }
  ToyJob resumed(model, unsplit, setup, disk);
  resumed.run();
  count(resumed);
  CHECK(events_of<StepEvent>(resumed.events).size() == 1);
  CHECK(std::ssize(resumed.replies) == workers);
  CHECK(disk.exported == unsplit.weights.back());
  return costs;
}

TEST_CASE("from 64 workers to 4,096, no rank's costs grow faster than the logarithm") {
  for (const int zero : {0, 1}) {
    const RankCosts small = costs_of_broken_run(64, zero);
    const RankCosts large = costs_of_broken_run(4096, zero);
    MESSAGE("ZeRO ", zero, ", 64 and 4,096 workers: ", small.other.messages, " and ",
            large.other.messages, " messages, ", small.other.bytes, " and ", large.other.bytes,
            " bytes, ", small.heap_bytes_by_worker, " and ", large.heap_bytes_by_worker,
            " bytes of heap; rank 0, by worker: ", small.first_by_worker.messages, " and ",
            large.first_by_worker.messages, " messages");
    // The job's logarithm doubles. That of a data-parallel group grows from 4 to 10.
    CHECK(4 * large.other.messages <= 10 * small.other.messages);
    CHECK(large.other.bytes <= 2 * small.other.bytes);
    CHECK(large.heap_bytes_by_worker <= 2 * small.heap_bytes_by_worker);
    CHECK(large.first_by_worker.messages <= small.first_by_worker.messages);
    CHECK(large.first_by_worker.bytes <= small.first_by_worker.bytes);
  }
}

}  // namespace
}  // namespace actorpp::testing
