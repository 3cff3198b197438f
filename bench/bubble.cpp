// The bubble of a real run with and without the barrier, under `mpirun -n 8`. The layers sleep, so
// two cores will do. Their times are the third row of Qi et al.'s Table 9, in milliseconds.
#include <chrono>
#include <thread>

#include "actorpp/simulate.hpp"
#include "bench/empty_layers.hpp"

namespace {

using namespace actorpp;

constexpr int stages = 8;
constexpr int chunks = 24;
constexpr int blocks_a_stage = 2;
constexpr PieceCost milliseconds{29.718, 29.444, 19.927, 0.527};

void sleep_as_a_block(LayerKind kind, ActionKind action) {
  if (kind != LayerKind::Block) return;
  const double time = action == ActionKind::Forward         ? milliseconds.forward
                      : action == ActionKind::BackwardInput ? milliseconds.backward_input
                                                            : milliseconds.backward_weight;
  std::this_thread::sleep_for(std::chrono::duration<double, std::milli>(time / blocks_a_stage));
}

void measure(Transport& transport, const std::string& name, bool barrier) {
  const Schedule schedule = make_schedule(name, {.stages = stages,
                                                 .chunks = chunks,
                                                 .memory_limit = 2 * stages,
                                                 .whole_share = milliseconds,
                                                 .barrier = barrier});
  const Topology topology = bench::empty_topology(
      {fmt::format("model.config.num_hidden_layers={}", stages * blocks_a_stage),
       fmt::format("pipeline.stages={}", stages), fmt::format("pipeline.chunks={}", chunks),
       fmt::format("pipeline.barrier={}", barrier), fmt::format("train.batch_size={}", chunks),
       "train.steps=7"});
  const double seconds = bench::train(transport, topology, sleep_as_a_block, &schedule);
  const Timing timing =
      simulate_without_barrier(schedule, equal_piece_costs(schedule.stage_of_piece, milliseconds));
  if (transport.rank() > 0) return;
  fmt::print("{}, barrier = {}: {:.3f} s a step, simulated {:.3f} s\n", name, barrier, seconds,
             (barrier ? timing.makespan : timing.period.value()) / 1000);
}

}  // namespace

int main() {
  bench::on_all_ranks([](Transport& transport) {
    for (const char* name : {"zb-h2", "auto"}) {
      for (const bool barrier : {true, false}) measure(transport, name, barrier);
    }
  });
}
