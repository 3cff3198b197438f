// The real actors and transport, around layers that compute nothing.
#pragma once

#include <ATen/Parallel.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/zeros.h>
#include <fmt/format.h>
#include <mpi.h>

#include <algorithm>
#include <functional>
#include <string>
#include <vector>

#include "actors/job.hpp"
#include "base/value_names.hpp"
#include "comm/local_transport.hpp"
#include "comm/mpi_transport.hpp"
#include "ops/buffer_pool.hpp"
#include "plan/resolve/resolve.hpp"

namespace actorpp::bench {

inline Topology empty_topology(const std::vector<std::string>& overrides) {
  constexpr std::string_view two_stages = R"(
model.config = { model_type = "llama", vocab_size = 8, hidden_size = 8, intermediate_size = 8, num_hidden_layers = 2, num_attention_heads = 2, tie_word_embeddings = false }
data = { train = "random", seq_len = 2 }
pipeline = { stages = 2, layers = "even", schedule = "1f1b", device = "cpu" }
train.threads = 1
checkpoint.every = 0
output.export = false
optimizer.clip_norm = 0
)";
  return Topology::parse(two_stages, "empty.toml", overrides);
}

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

/// Stands for a layer's F, B or W.
using OnAction = std::function<void(LayerKind, ActionKind)>;

class EmptyBackward final : public Backward {
 public:
  EmptyBackward(Values gradients, LayerKind kind, const OnAction& on_action)
      : gradients_(std::move(gradients)), kind_(kind), on_action_(on_action) {}
  Values run(const Values& /*gradients*/, WeightWork* deferred) override {
    on_action_(kind_, ActionKind::BackwardInput);
    const auto weights = [kind = kind_, &work = on_action_] {
      work(kind, ActionKind::BackwardWeight);
    };
    if (deferred != nullptr) {
      deferred->emplace_back(weights);
    } else {
      weights();
    }
    return std::move(gradients_);
  }

 private:
  Values gradients_;
  LayerKind kind_;
  const OnAction& on_action_;
};

class EmptyLayer final : public LayerInstance {
 public:
  EmptyLayer(LayerKind kind, const OnAction& on_action) : kind_(kind), on_action_(on_action) {
    loss_.set(value_names::loss, at::scalar_tensor(0, at::kDouble));
    loss_.set(value_names::scored, at::scalar_tensor(1, at::kLong));
  }
  ForwardResult forward(const Values& inputs, const Context& /*context*/) const override {
    on_action_(kind_, ActionKind::Forward);
    return {kind_ == LayerKind::Head ? loss_ : inputs,
            std::make_unique<EmptyBackward>(inputs, kind_, on_action_)};
  }

 private:
  LayerKind kind_;
  const OnAction& on_action_;
  Values loss_;
};

/// The median step's seconds, on the first rank. A `schedule` replaces the topology's.
inline double train(Transport& transport, const Topology& topology, const OnAction& on_action,
                    const Schedule* schedule = nullptr) {
  const ModelSpec model = describe_model(topology, {});
  Layout layout = resolve_layout(topology, model, transport.ranks());
  if (schedule != nullptr) {
    layout.schedule = *schedule;
    layout.blocks.assign(schedule->pieces(), model.blocks() / schedule->pieces());
    layout.recompute.assign(schedule->pieces(), 0);
  }
  JobSetup setup;
  setup.placement = std::make_shared<Placement>(model, layout);
  setup.assignment.topology = topology;
  setup.assignment.train_data = std::make_shared<SameSamples>();
  setup.assignment.layer_factory = [&](const ModelSpec& spec, int layer, const auto&) {
    return std::make_unique<EmptyLayer>(spec.layers[layer].kind, on_action);
  };
  std::vector<double> seconds;
  setup.supervision.on_event = [&](const Event& event) {
    if (const auto* step = std::get_if<StepEvent>(&event)) seconds.push_back(step->seconds);
  };
  ClientMailbox mailbox;
  Job(setup, transport, mailbox).call({protocol::Request::Kind::Train}, {});
  std::ranges::sort(seconds);
  return seconds.empty() ? 0 : seconds[seconds.size() / 2];
}

inline void abort_ranks(const std::string& text) {
  fmt::print(stderr, "{}\n", text);
  MPI_Abort(MPI_COMM_WORLD, 1);
}

/// Starts and ends MPI around `measure`.
inline void on_all_ranks(const std::function<void(Transport&)>& measure) {
  ops::use_pooled_cpu_allocator();
  at::set_num_threads(1);
  int provided = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided);
  try {
    int ranks = 0;
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    const std::unique_ptr<Transport> transport =
        ranks == 1 ? std::make_unique<LocalTransport>()
                   : make_mpi_transport(MPI_COMM_WORLD, 60, abort_ranks);
    measure(*transport);
  } catch (const std::exception& error) {
    abort_ranks(error.what());
  }
  MPI_Finalize();
}

}  // namespace actorpp::bench
