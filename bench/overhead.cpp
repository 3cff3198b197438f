// What the runtime itself costs: the real actors and transport, around layers that do nothing.
// Two stages, in one process or under `mpirun -n 2`. `overhead-bench [STEPS]` prints JSON.
#include <ATen/Parallel.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/zeros.h>
#include <fmt/format.h>
#include <mpi.h>

#include <algorithm>
#include <chrono>
#include <ctime>
#include <functional>
#include <string>
#include <thread>
#include <vector>

#include "actors/job.hpp"
#include "base/value_names.hpp"
#include "comm/local_transport.hpp"
#include "comm/mpi_transport.hpp"
#include "ops/buffer_pool.hpp"
#include "plan/resolve/resolve.hpp"

namespace {

using namespace actorpp;

constexpr std::string_view two_stages = R"(
model.config = { model_type = "llama", vocab_size = 8, hidden_size = 8, intermediate_size = 8, num_hidden_layers = 2, num_attention_heads = 2, tie_word_embeddings = false }
data = { train = "random", seq_len = 2 }
pipeline = { stages = 2, layers = "even", schedule = "1f1b", device = "cpu" }
train.threads = 1
checkpoint.every = 0
output.export = false
)";
constexpr int chunks = 500;
constexpr double idle_seconds_a_step = 0.125;

/// Every microbatch is one tensor of 8 kB, which goes down the pipeline and comes back.
class SameSamples final : public Samples {
 public:
  SameSamples() { values_.set("hidden", at::zeros({32, 64}), true); }
  int64_t samples() const override { return 0; }
  std::string fingerprint() const override { return "same"; }
  int64_t scored_tokens(SampleRange range) const override { return range.count; }
  Values microbatch(SampleRange /*range*/) const override { return values_; }

 private:
  Values values_;
};

class EmptyBackward final : public Backward {
 public:
  explicit EmptyBackward(Values gradients) : gradients_(std::move(gradients)) {}
  Values run(const Values& /*gradients*/, WeightWork* /*deferred*/) override {
    return std::move(gradients_);
  }

 private:
  Values gradients_;
};

using OnForward = std::function<void(LayerKind)>;

class EmptyLayer final : public LayerInstance {
 public:
  EmptyLayer(LayerKind kind, OnForward on_forward)
      : kind_(kind), on_forward_(std::move(on_forward)) {
    loss_.set(value_names::loss, at::scalar_tensor(0, at::kDouble));
    loss_.set(value_names::scored, at::scalar_tensor(1, at::kLong));
  }
  ForwardResult forward(const Values& inputs, const Context& /*context*/) const override {
    on_forward_(kind_);
    return {kind_ == LayerKind::Head ? loss_ : inputs, std::make_unique<EmptyBackward>(inputs)};
  }

 private:
  LayerKind kind_;
  OnForward on_forward_;
  Values loss_;
};

/// Each step's seconds, on the first rank.
std::vector<double> train(Transport& transport, int microbatches, int steps,
                          const OnForward& on_forward) {
  const Topology topology = Topology::parse(
      two_stages, "overhead.toml",
      {fmt::format("pipeline.chunks={}", microbatches),
       fmt::format("train.batch_size={}", microbatches), fmt::format("train.steps={}", steps)});
  const ModelSpec model = describe_model(topology, {});
  JobSetup setup;
  setup.placement =
      std::make_shared<Placement>(model, resolve_layout(topology, model, transport.ranks()));
  setup.assignment.topology = topology;
  setup.assignment.train_data = std::make_shared<SameSamples>();
  setup.assignment.layer_factory = [&](const ModelSpec& spec, int layer, const auto&) {
    return std::make_unique<EmptyLayer>(spec.layers[layer].kind, on_forward);
  };
  std::vector<double> seconds;
  setup.supervision.on_event = [&](const Event& event) {
    if (const auto* step = std::get_if<StepEvent>(&event)) seconds.push_back(step->seconds);
  };
  ClientMailbox mailbox;
  Job(setup, transport, mailbox).call({protocol::Request::Kind::Train}, {});
  return seconds;
}

/// The median step over one stage's actions, so waiting for a message counts.
double action_seconds(Transport& transport, int steps) {
  std::vector<double> seconds = train(transport, chunks, steps, [](LayerKind) {});
  std::ranges::sort(seconds);
  return seconds.empty() ? 0 : seconds[seconds.size() / 2] / (2 * chunks);
}

/// The share of a core that the last rank takes while the first is stuck in one long forward.
double idle_share(Transport& transport, double seconds) {
  std::vector<double> wall;
  std::vector<double> cpu;
  train(transport, 1, 2, [&](LayerKind kind) {
    if (kind == LayerKind::Block) return;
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

void abort_ranks(const std::string& text) {
  fmt::print(stderr, "{}\n", text);
  MPI_Abort(MPI_COMM_WORLD, 1);
}

void measure(int steps) {
  int ranks = 0;
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  const std::unique_ptr<Transport> transport =
      ranks == 1 ? std::make_unique<LocalTransport>()
                 : make_mpi_transport(MPI_COMM_WORLD, 60, abort_ranks);
  std::string figures = fmt::format(R"("action_seconds": {})", action_seconds(*transport, steps));
  if (ranks > 1) {
    const double share = idle_share(*transport, steps * idle_seconds_a_step);
    figures += fmt::format(R"(, "idle_share": {})", share);
  }
  if (transport->rank() == 0) fmt::print("{{{}}}\n", figures);
}

}  // namespace

int main(int argc, char** argv) {
  ops::use_pooled_cpu_allocator();
  at::set_num_threads(1);
  int provided = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided);
  try {
    measure(argc > 1 ? std::stoi(argv[1]) : 40);
  } catch (const std::exception& error) {
    abort_ranks(error.what());
  }
  MPI_Finalize();
}
