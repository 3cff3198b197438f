// What the runtime itself costs: the real actors and transport, around layers that do nothing.
// Two stages, in one process or under `mpirun -n 2`. `overhead-bench [STEPS]` prints JSON.
#include <chrono>
#include <ctime>
#include <thread>

#include "bench/empty_layers.hpp"

namespace {

using namespace actorpp;

constexpr int chunks = 500;
constexpr double idle_seconds_a_step = 0.125;

Topology with_chunks(int microbatches, int steps) {
  return bench::empty_topology({fmt::format("pipeline.chunks={}", microbatches),
                                fmt::format("train.batch_size={}", microbatches),
                                fmt::format("train.steps={}", steps)});
}

/// The median step over one stage's actions, so waiting for a message counts.
double action_seconds(Transport& transport, int steps) {
  return bench::train(transport, with_chunks(chunks, steps), [](LayerKind, ActionKind) {}) /
         (2 * chunks);
}

/// The share of a core that the last rank takes while the first is stuck in one long forward.
double idle_share(Transport& transport, double seconds) {
  std::vector<double> wall;
  std::vector<double> cpu;
  bench::train(transport, with_chunks(1, 2), [&](LayerKind kind, ActionKind action) {
    if (kind == LayerKind::Block || action != ActionKind::Forward) return;
    if (kind == LayerKind::Embedding && !wall.empty()) {
      std::this_thread::sleep_for(std::chrono::duration<double>(seconds));
    }
    wall.push_back(steady_seconds());
    cpu.push_back(static_cast<double>(std::clock()) / CLOCKS_PER_SEC);
  });
  const double share = (cpu.at(1) - cpu.at(0)) / (wall.at(1) - wall.at(0));
  const std::vector<std::string> shares = transport.gather(fmt::format("{}", share));
  return std::stod(transport.broadcast(shares.empty() ? "" : shares.back()));
}

}  // namespace

int main(int argc, char** argv) {
  bench::on_all_ranks([&](Transport& transport) {
    const int steps = argc > 1 ? std::stoi(argv[1]) : 40;
    std::string figures = fmt::format(R"("action_seconds": {})", action_seconds(transport, steps));
    if (transport.ranks() > 1) {
      const double share = idle_share(transport, steps * idle_seconds_a_step);
      figures += fmt::format(R"(, "idle_share": {})", share);
    }
    if (transport.rank() == 0) fmt::print("{{{}}}\n", figures);
  });
}
