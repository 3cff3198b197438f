#include <doctest/doctest.h>

#include <algorithm>
#include <deque>
#include <tuple>

#include "program/lower.hpp"
#include "tests/protocol/toy_model.hpp"

namespace actorpp::testing {
namespace {

/// The workers that must run a kernel together, and what they must agree on.
using Kernel = std::tuple<std::vector<int>, size_t, StageInput, FsdpUnit>;

std::deque<Kernel> kernels_of(const Placement& placement, const Schedule& schedule, int worker,
                              Backend backend) {
  const Layout& layout = placement.layout();
  const Sharding sharding(placement, worker);
  std::deque<Kernel> kernels;
  const auto transfer = [&](int stage, StageInput input) {
    const int peer = layout.worker(stage, layout.pipeline_group_of(worker));
    if (peer == worker) return;
    kernels.push_back({{std::min(worker, peer), std::max(worker, peer)}, 0, input, {}});
  };
  for (const Instruction& each : lower(schedule, placement, sharding, backend, Stale::All)) {
    if (const auto* send = std::get_if<Send>(&each)) transfer(send->stage, send->input);
    if (const auto* receive = std::get_if<Receive>(&each)) transfer(receive->stage, receive->input);
    if (const auto* unshard = std::get_if<Unshard>(&each)) {
      kernels.emplace_back(mesh_group(layout, worker, GroupKind::DataParallel).workers.to_vector(),
                           each.index(), StageInput(), unshard->unit);
    }
    if (const auto* reduce = std::get_if<ReduceGradient>(&each)) {
      kernels.emplace_back(
          gradient_group(placement, sharding, reduce->group, reduce->unit.bucket, reduce->layer)
              .workers.to_vector(),
          each.index(), StageInput(), reduce->unit);
    }
  }
  return kernels;
}

/// Each GPU runs one kernel at a time, which ends once it is at the front on all of its GPUs.
bool all_kernels_end(const Placement& placement, const Schedule& schedule, Backend backend) {
  std::vector<std::deque<Kernel>> gpus(placement.layout().workers());
  for (int worker = 0; auto& gpu : gpus) gpu = kernels_of(placement, schedule, worker++, backend);
  for (bool moved = true; std::exchange(moved, false);) {
    for (const std::deque<Kernel>& gpu : gpus) {
      if (gpu.empty()) continue;
      const Kernel kernel = gpu.front();
      const auto runs_it = [&](int worker) {
        return !gpus[worker].empty() && gpus[worker].front() == kernel;
      };
      if (!std::ranges::all_of(std::get<0>(kernel), runs_it)) continue;
      for (const int worker : std::get<0>(kernel)) gpus[worker].pop_front();
      moved = true;
    }
  }
  return std::ranges::all_of(gpus, &std::deque<Kernel>::empty);
}

TEST_CASE("NCCL's programs end on GPUs that run one kernel at a time, as buffered ones would not") {
  int buffered_hangs = 0;
  for (int seed = 0; seed < 400; ++seed) {
    INFO("seed ", seed);
    Dice dice(seed);
    const ModelSpec model = random_model(dice);
    const int stages = dice.roll(1, 5);
    const Placement placement(model, random_layout(dice, model, stages, dice.roll(1, 4)));
    const Schedule& schedule = placement.layout().schedule;
    CHECK(all_kernels_end(placement, schedule, Backend::Nccl));
    CHECK(all_kernels_end(placement, forward_only(schedule, schedule.chunks), Backend::Nccl));
    buffered_hangs += all_kernels_end(placement, schedule, Backend::Mpi) ? 0 : 1;
  }
  CHECK(buffered_hangs > 100);
}

TEST_CASE("reductions and gathers start before the layers that hide them") {
  ModelSpec model;
  model.layers = {{.kind = LayerKind::Embedding},
                  {.buckets = {0}},
                  {.buckets = {1}},
                  {.kind = LayerKind::Head}};
  model.buckets = {{.layers = {1}, .elements = 4}, {.layers = {2}, .elements = 4}};
  const auto letters = [&](int zero, int replicas = 8, int prefetch = 1) {
    const Placement placement(model, {.replicas = replicas,
                                      .zero = zero,
                                      .prefetch = prefetch,
                                      .schedule = make_schedule("1f1b", {}),
                                      .blocks = {2}});
    std::string text;
    for (const Instruction& each : lower(placement.layout().schedule, placement,
                                         Sharding(placement, 0), Backend::Nccl, Stale::None)) {
      // Compute, Unshard and its wait, ReduceGradient and its wait.
      if (const char letter = " C  Uu  Rr      "[each.index()]; letter != ' ') text += letter;
    }
    return text;
  };
  CHECK(letters(0) == "CCRCRCr");
  CHECK(letters(3) == "UCUuCUuCCCUuCRuCRCr");
  CHECK(letters(3, 8, 0) == "CUuCUuCCCUuCRUuCRCr");
  // With one gradient buffer, the first reduction is waited for between the next layer's B and W.
  CHECK(letters(2, 4) == "CCCCRCrCRCr");
}

}  // namespace
}  // namespace actorpp::testing
