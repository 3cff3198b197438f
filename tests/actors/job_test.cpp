#include <ATen/ops/ones.h>
#include <fmt/format.h>

#include <atomic>
#include <mutex>

#include "actors/job.hpp"
#include "comm/local_transport.hpp"
#include "data/batches.hpp"
#include "device/failure.hpp"
#include "plan/resolve/resolve.hpp"
#include "tests/support/ranks.hpp"
#include "tests/support/tensor_test.hpp"

using namespace actorpp;

namespace {

constexpr std::string_view tiny_topology = R"(
model.config = { model_type = "llama", vocab_size = 64, hidden_size = 16, intermediate_size = 24, num_hidden_layers = 4, num_attention_heads = 2, tie_word_embeddings = true }
data = { train = "random", seq_len = 8 }
pipeline = { stages = 2, chunks = 4, layers = "even" }
parallel.replicas = 2
train = { steps = 3, batch_size = 8, threads = 1 }
checkpoint.every = 0
output.export = false
)";

/// A layer whose every forward passes through `after`.
class WatchedLayer final : public LayerInstance {
 public:
  using After = std::function<void(const Values& inputs, const Context&, ForwardResult&)>;
  WatchedLayer(std::unique_ptr<LayerInstance> layer, After after)
      : layer_(std::move(layer)), after_(std::move(after)) {}
  ForwardResult forward(const Values& inputs, const Context& context) const override {
    ForwardResult result = layer_->forward(inputs, context);
    after_(inputs, context, result);
    return result;
  }

 private:
  std::unique_ptr<LayerInstance> layer_;
  After after_;
};

/// Holds a share of `token` until the weights' gradients are in.
class CountedBackward final : public Backward {
 public:
  CountedBackward(std::unique_ptr<Backward> backward, std::shared_ptr<int> token)
      : backward_(std::move(backward)), token_(std::move(token)) {}
  Values run(const Values& gradients, WeightWork* deferred) override {
    if (deferred != nullptr) deferred->emplace_back([token = token_] {});
    return backward_->run(gradients, deferred);
  }

 private:
  std::unique_ptr<Backward> backward_;
  std::shared_ptr<int> token_;
};

/// Trains to the end, or until `stop`. Returns the text of its failure, if it has one.
std::string run_job(const JobSetup& setup, Transport& transport,
                    const std::atomic<bool>& stop = false) {
  ClientMailbox mailbox;
  Job job(setup, transport, mailbox);
  return failure_in([&] { job.call({}, {.stop = &stop}); });
}

struct TinyJob {
  explicit TinyJob(const std::vector<std::string>& overrides = {})
      : topology(Topology::parse(tiny_topology, "tiny.toml", overrides)),
        model(describe_model(topology, {})) {
    place_on(transport->ranks());
    setup.assignment.topology = topology;
    setup.assignment.train_data = std::make_shared<Batches>(
        topology, DataUse::Train, model,
        prepare_data(topology, DataUse::Train, model, {}, [](const std::string&) {}));
  }

  void place_on(int ranks) {
    Layout layout = resolve_layout(topology, model, ranks);
    std::vector<std::string> devices(layout.workers());
    for (int worker = 0; std::string& device : devices) {
      device = testing::device_of_rank(layout.rank_of(worker++)).str();
    }
    layout.devices = devices;
    setup.placement = std::make_shared<Placement>(model, std::move(layout));
  }
  void watch(int watched, const WatchedLayer::After& after) {
    setup.assignment.layer_factory = [=](const ModelSpec& spec, int layer, const auto& buckets) {
      std::unique_ptr<LayerInstance> made = make_layer(spec, layer, buckets);
      return layer == watched ? std::make_unique<WatchedLayer>(std::move(made), after)
                              : std::move(made);
    };
  }
  std::string run() const { return run_job(setup, *transport); }

  std::unique_ptr<Transport> transport = testing::connect_ranks();
  Topology topology;
  ModelSpec model;
  JobSetup setup;
};

}  // namespace

TEST_CASE("an exception in a layer ends the job on every rank, and says where") {
  TinyJob job({"pipeline.stages=4", "parallel.replicas=1"});
  int forwards = 0;
  job.watch(4, [&](const Values&, const Context&, ForwardResult&) {
    if (++forwards == 7) at::ones({2}).add(at::ones({3}));
  });
  const std::string failure = job.run();
  CAPTURE(failure);
  CHECK(failure.starts_with(fmt::format(
      "rank {}, stage 3, replica 0, step 2, microbatch 2, in the forward: The size of tensor",
      job.transport->ranks() - 1)));
  CHECK(failure.find('\n') == std::string::npos);
}

TEST_CASE("out of memory names the stage and what to change") {
  TinyJob job;
  job.watch(3, [](const Values&, const Context&, ForwardResult&) {
    TORCH_CHECK_WITH(OutOfMemoryError, false, "CUDA out of memory.");
  });
  const std::string failure = job.run();
  for (const char* part : {"stage 1", "CUDA out of memory.", "pipeline.recompute"}) {
    CHECK(failure.find(part) != std::string::npos);
  }
}

TEST_CASE("the transport changes no bit of a training") {
  std::vector<std::string> layout = {"pipeline.schedule=zbv", "train.steps=4"};
  const auto with = [&](const std::vector<std::string>& axes) {
    for (const std::string& axis : axes) layout.push_back("parallel." + axis);
  };
  SUBCASE("replicas") {}
  SUBCASE("ZeRO") { with({"tensor=2", "zero=3", "offload=optimizer"}); }
  SUBCASE("tensor") { with({"replicas=1", "tensor=2", "sequence_mode=ring"}); }
  SUBCASE("sequence") { with({"replicas=1", "sequence=2", "sequence_mode=ring_attn", "zero=2"}); }
  TinyJob job(layout);
  std::vector<double> figures;
  job.setup.supervision.on_event = [&](const Event& event) {
    if (const auto* step = std::get_if<StepEvent>(&event)) {
      figures.insert(figures.end(), {step->loss, step->grad_norm});
    }
  };
  job.setup.supervision.job.rebalance = [](Layout layout, const StepEvent& step, int64_t) {
    layout.blocks = {2, 1, 1, 0};
    return step.step == 2 ? std::optional(layout) : std::nullopt;
  };
  CHECK(job.run().empty());
  if (job.transport->rank() != 0) return;

  const std::vector<double> on_ranks = std::exchange(figures, {});
  job.place_on(1);
  LocalTransport alone;
  CHECK(run_job(job.setup, alone).empty());
  CHECK(figures.size() == 8);
  CHECK((figures == on_ranks));
}

TEST_CASE("a worker that hangs in a layer is named, and every rank's call ends") {
  TinyJob job({"pipeline.stages=4", "parallel.replicas=1", "supervisor.stall_timeout=2"});
  std::promise<void> released;
  int forwards = 0;
  job.watch(4, [&](const Values&, const Context&, ForwardResult&) {
    if (++forwards == 7) released.get_future().wait();
  });
  std::string told;
  ClientMailbox mailbox([&](const std::string& text) { told = text; });
  Job running(job.setup, *job.transport, mailbox);
  const std::string failure = failure_in([&] { running.call({}, {}); });
  released.set_value();

  const int last = job.transport->ranks() - 1;
  CHECK(failure.starts_with(
      fmt::format("no worker has made progress in step 2 for 2 s: rank {} "
                  "(stage 3) is stuck in the forward of microbatch 2, at layer 4;",
                  last)));
  CHECK(told == (job.transport->rank() == 0 ? failure : ""));
  CHECK(running.is_stuck() == (job.transport->rank() == last));
}

TEST_CASE("an exception in an event's callback ends the job on every rank") {
  TinyJob job;
  job.setup.supervision.on_event = [](const Event&) { throw std::runtime_error("disk is full"); };
  const std::string failure = job.run();
  CHECK(failure == "disk is full");
}

TEST_CASE("a stop that the last rank asks for interrupts them all") {
  TinyJob job({"train.steps=1000000"});
  bool interrupted = false;
  job.setup.supervision.on_event = [&](const Event& event) {
    if (const auto* end = std::get_if<EndEvent>(&event)) interrupted = end->interrupted;
  };
  const Transport& ranks = *job.transport;
  CHECK(run_job(job.setup, *job.transport, ranks.rank() + 1 == ranks.ranks()).empty());
  CHECK(interrupted == (ranks.rank() == 0));
}

TEST_CASE("the copies of a tied weight stay bit-identical") {
  TinyJob job;
  std::mutex mutex;
  std::vector<at::Tensor> copies;
  at::Tensor initial;
  job.setup.assignment.layer_factory = [&](const ModelSpec& spec, int layer, const auto& buckets) {
    const std::scoped_lock lock(mutex);
    for (size_t index = 0; index < buckets.size(); ++index) {
      if (spec.buckets[spec.layers[layer].buckets[index]].layers.size() < 2) continue;
      copies.push_back(buckets[index].weights);
      initial = copies.back().clone();
    }
    return make_layer(spec, layer, buckets);
  };
  CHECK(job.run().empty());
  CHECK(std::ssize(copies) == 4 / job.transport->ranks());
  for (const at::Tensor& copy : copies) {
    CHECK_FALSE(copy.equal(initial));
    const std::string bytes(static_cast<const char*>(copy.cpu().data_ptr()), copy.nbytes());
    for (const std::string& other : job.transport->gather(bytes)) CHECK((other == bytes));
    CHECK(copy.equal(copies.front()));
  }
}

TEST_CASE("live activations do not grow with the chunks") {
  for (const std::string schedule : {"1f1b", "zb-h1", "gpipe"}) {
    for (const int chunks : {4, 32}) {
      TinyJob job({"pipeline.schedule=" + schedule, fmt::format("pipeline.chunks={}", chunks),
                   fmt::format("train.batch_size={}", 2 * chunks), "train.steps=1"});
      std::atomic<long> peak = 0;
      job.watch(1, [&](const Values&, const Context&, ForwardResult& result) {
        thread_local const auto token = std::make_shared<int>();  // each stage has its own thread
        result.backward = std::make_unique<CountedBackward>(std::move(result.backward), token);
        if (token.use_count() - 1 > peak) peak = token.use_count() - 1;
      });
      CHECK(job.run().empty());
      if (job.transport->rank() == 0) CHECK(peak == (schedule == "gpipe" ? chunks : 2));
    }
  }
}
