#include <c10/core/Allocator.h>
#include <c10/core/CPUAllocator.h>

#include <array>
#include <cstdlib>
#include <memory>
#include <string>
#include <vector>

#include "base/value_names.hpp"
#include "comm/fake_group.hpp"
#include "cost/traffic.hpp"
#include "cost/worker_parts.hpp"
#include "nn/parallel/context_shards.hpp"
#include "ops/indices.hpp"
#include "plan/resolve/axes.hpp"
#include "spec/architecture.hpp"
#include "spec/parts.hpp"
#include "tests/nn/whole_model.hpp"
#include "tests/spec/small_models.hpp"
#include "tests/support/tensor_test.hpp"
#include "tests/support/thread_group.hpp"

namespace actorpp::testing {
namespace {

using SequenceMode = Topology::SequenceMode;

/// Counts the live bytes of the tensors that are made while it is the CPU's allocator.
class CountingAllocator final : public c10::Allocator {
 public:
  int64_t live_bytes() const { return live_bytes_; }

  c10::DataPtr allocate(size_t bytes) override {
    auto* block = new Block{c10::GetDefaultCPUAllocator()->allocate(bytes), bytes, this};
    live_bytes_ += static_cast<int64_t>(bytes);
    const auto release = [](void* context) {
      const std::unique_ptr<Block> freed(static_cast<Block*>(context));
      freed->owner->live_bytes_ -= static_cast<int64_t>(freed->bytes);
    };
    return {block->memory.get(), block, release, at::kCPU};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  struct Block {
    c10::DataPtr memory;
    size_t bytes = 0;
    CountingAllocator* owner = nullptr;
  };
  int64_t live_bytes_ = 0;
};

Values copy_of(const Values& values) {
  Values copy;
  for (const Value& value : values)
    copy.set(value.name, value.tensor.clone(), value.carries_gradient);
  return copy;
}

/// What one layer holds after F and after a split B, once its caller has let go of everything.
LayerLoad measure(const LayerInstance& layer, const Values& inputs, const Values& outputs,
                  const Context& context = {}) {
  static CountingAllocator counter;  // a kernel's scratch may outlive the test
  c10::Allocator* const usual = c10::GetCPUAllocator();
  c10::SetCPUAllocator(&counter);
  const int64_t before = counter.live_bytes();
  LayerLoad load;
  std::unique_ptr<Backward> backward = layer.forward(copy_of(inputs), context).backward;
  load.saved_bytes = counter.live_bytes() - before;
  WeightWork deferred;
  if (backward) backward->run(copy_of(outputs), &deferred);
  load.queued_bytes = counter.live_bytes() - before;
  c10::SetCPUAllocator(usual);
  for (const Value& value : outputs)
    load.output_bytes += static_cast<int64_t>(value.tensor.nbytes());
  return load;
}

/// The same model with a block for each sublayer, so that a layer's load is one component's.
ModelSpec one_component_a_layer(ModelSpec spec) {
  Architecture model{.optional_prefix = spec.architecture->optional_prefix};
  for (const auto& tree : spec.architecture->layers) {
    const auto* block = std::get_if<BlockSpec>(&tree);
    if (block == nullptr) {
      model.layers.push_back(tree);
      continue;
    }
    BlockSpec single = *block;
    for (const BlockSpec::Sublayer& sublayer : block->sublayers) {
      single.sublayers = {sublayer};
      model.layers.emplace_back(single);
      single.relative_bias.reset();
    }
  }
  spec.architecture = std::make_shared<Architecture>(std::move(model));
  declare_model(spec);
  return spec;
}

/// Each way in which `size` workers can divide a layer.
std::vector<Topology::Parallel> divisions_of(const ModelSpec& model, int size) {
  if (model.encoder_decoder) return {{.tensor = size}};
  std::vector<Topology::Parallel> divisions = {
      {.tensor = size},
      {.tensor = size, .sequence_mode = SequenceMode::SplitGather},
      {.tensor = size, .sequence_mode = SequenceMode::Ring},
      {.sequence = size, .sequence_mode = SequenceMode::AllToAll},
      {.sequence = size, .sequence_mode = SequenceMode::RingAttention}};
  std::erase_if(divisions, [&](const auto& one) { return object_to_axes(one, model).has_value(); });
  return divisions;
}

Context context_in(ProcessGroup& group, const Topology::Parallel& parallel) {
  return {.tensor_group = parallel.tensor > 1 ? &group : nullptr,
          .context_group = parallel.sequence > 1 ? &group : nullptr,
          .sequence_mode = parallel.sequence_mode};
}

/// One sample of `seq_len` tokens, of which a context worker is given only its own.
Values sample_for(const WholeModel& model, const Context& context) {
  const int64_t length = model.spec.seq_len;
  Values values = model.microbatch({{0, length, length}}, /*score_all=*/true);
  if (const ProcessGroup* group = context.context_group) {
    const auto rows =
        nn::context_rows({&length, 1}, context.sequence_mode, group->rank(), group->size());
    const at::Tensor own = index_tensor(nn::positions_of(rows), at::kCPU);
    values.set(value_names::tokens, values.at(value_names::tokens).index_select(0, own));
  }
  return values;
}

const AttentionSpec* attention_of(const ModelSpec& model, size_t layer) {
  const auto* block = std::get_if<BlockSpec>(&model.architecture->layers[layer]);
  return block != nullptr ? std::get_if<AttentionSpec>(&block->sublayers[0].branch) : nullptr;
}

/// A layer's load, plus the two things that a divided layer holds and does not declare.
LayerLoad expected_load(const ModelSpec& part, size_t layer, const Topology::Parallel& parallel) {
  LayerLoad load = part.layers[layer].load;
  const int64_t rows = part.seq_len / parallel.sequence;
  // A context worker passes on the other workers' targets too.
  if (layer + 1 < part.layers.size()) load.output_bytes += 8 * (part.seq_len - rows);
  // The first tensor worker queues one gradient for the positions and one for its tokens.
  if (layer == 0 && parallel.tensor > 1 && part.max_positions) load.queued_bytes *= 2;
  return load;
}

void check_held_bytes(const ModelSpec& whole, const Topology::Parallel& parallel) {
  CAPTURE(parallel.tensor);
  CAPTURE(static_cast<int>(parallel.sequence_mode));
  const int64_t length = whole.seq_len;
  // Less than one hidden state: room for indices, a bias and the norms' gradients.
  const int64_t rows = parallel.sequence_mode == SequenceMode::None ? length : length / 2;
  const int64_t slack_bytes = rows * 16 * 3;
  FakeProcessGroup group(0, 2);
  const Context context = context_in(group, parallel);
  WholeModel model(WorkerParts(whole, parallel).of(0));
  Values values = sample_for(model, context);
  model.train(values, context);
  for (size_t index = 0; index < model.layers.size(); ++index) {
    const LayerLoad expected = expected_load(model.spec, index, parallel);
    CAPTURE(index);
    const Values outputs = model.layers[index]->forward(values, context).outputs;
    const LayerLoad held = measure(*model.layers[index], values, outputs, context);
    CAPTURE(held.saved_bytes - expected.saved_bytes);
    CHECK(std::abs(held.saved_bytes - expected.saved_bytes) < slack_bytes);
    CHECK(std::abs(held.queued_bytes - expected.queued_bytes) < slack_bytes);
    CHECK(std::abs(held.output_bytes - expected.output_bytes) < 64);
    values = outputs;
  }
}

TEST_CASE("a block, and each component alone, holds the bytes that it declares") {
  for (const std::string& config : model_variants()) {
    CAPTURE(config);
    const ModelSpec blocks = describe(config, 32);
    check_held_bytes(blocks, {});
    const ModelSpec components = one_component_a_layer(blocks);
    check_held_bytes(components, {});
    for (const auto& parallel : divisions_of(blocks, 2)) check_held_bytes(components, parallel);
  }
}

TEST_CASE("a block in fp8 holds the bytes that it declares, with its blocks' scales") {
  constexpr int length = 160;  // two blocks of tokens
  std::string config = small_llama + "[train]\nprecision = 'fp8'\n[fp8]\nrecipe = ";
  config.replace(config.find("24"), 2, "48");  // a width that fp8 takes
  const auto beyond_declared = [&](const std::string& recipe) {
    const ModelSpec spec = describe(config + recipe, length);
    ModelSpec in_bf16 = spec;
    in_bf16.precision = Topology::Precision::Bf16;
    const WholeModel model(in_bf16, at::kBFloat16);
    const int64_t revision = 1;
    const at::Tensor weights = model.buckets[spec.layers[1].buckets.front()].weights;
    const auto block = make_layer(spec, 1, {{weights, weights.to(at::kFloat), &revision}});
    const Values inputs = model.layers[0]->forward(sample_for(model, {}), {}).outputs;
    const LayerLoad held = measure(*block, inputs, block->forward(inputs, {}).outputs);
    const LayerLoad& declared = spec.layers[1].load;
    return std::array{held.saved_bytes - declared.saved_bytes,
                      held.queued_bytes - declared.queued_bytes};
  };
  const auto current = beyond_declared("'current'");
  const auto blockwise = beyond_declared("'blockwise'");
  for (const size_t index : {0, 1}) {
    CHECK(std::abs(current[index]) < length * 16);            // less than one hidden state in fp8
    CHECK(std::abs(blockwise[index] - current[index]) < 64);  // the single scales are not declared
  }
}

struct SentBytes {
  double forward = 0;
  double backward = 0;
};

/// By worker and layer, for one sample.
std::vector<std::vector<SentBytes>> count_sent_bytes(const ModelSpec& whole,
                                                     const Topology::Parallel& parallel) {
  ThreadGroup threads(parallel.tensor * parallel.sequence);
  return threads.run([&](ProcessGroup& group) {
    int64_t counted = 0;
    const auto since_last = [&] {
      const int64_t before = std::exchange(counted, threads.sent_bytes(group.rank()));
      return static_cast<double>(counted - before);
    };
    WholeModel model(tensor_part(whole, group.rank() % parallel.tensor, parallel.tensor));
    Values values = sample_for(model, context_in(group, parallel));
    std::vector<SentBytes> sent(model.layers.size());
    for (size_t layer = 0; layer < sent.size(); ++layer) {
      ForwardResult result = model.layers[layer]->forward(values, context_in(group, parallel));
      values = std::move(result.outputs);
      model.backwards[layer] = std::move(result.backward);
      sent[layer].forward = since_last();
    }
    values = {};
    for (size_t layer = sent.size(); layer-- > 0;) {
      if (!model.backwards[layer]) break;
      values = model.backwards[layer]->run(values, nullptr);
      sent[layer].backward = since_last();
    }
    return sent;
  });
}

/// The declared collectives, as the cost model prices them.
std::vector<SentBytes> declared_sent_bytes(Topology topology, const ModelSpec& whole,
                                           const Topology::Parallel& parallel) {
  topology.parallel = parallel;
  topology.train.batch_size = 1;
  const Costs costs = layout_costs(topology, WorkerParts(whole, parallel).busiest(), {}, {});
  std::vector<SentBytes> sent;
  sent.reserve(costs.traffic.size());
  for (const LayerTraffic& layer : costs.traffic) {
    const auto& [forward, backward] =
        layer[parallel.tensor > 1 ? TrafficAxis::Tensor : TrafficAxis::Context];
    sent.push_back({forward.bytes, backward.bytes});
  }
  // The loss's two float64 numbers a token are too few to declare.
  sent.back().forward += 16.0 * (parallel.tensor - 1) * whole.seq_len;
  // Each cross-attention declares the all-reduce of the encoder's gradient that the bridge runs
  // for all of them. It is as large as the embedding's.
  for (size_t layer = 0; layer < sent.size(); ++layer) {
    const AttentionSpec* attention = attention_of(whole, layer);
    if (attention == nullptr || !attention->memory || whole.lora) continue;
    sent[layer].backward -= sent.front().forward;
    sent[whole.encoder_layers].backward = sent.front().forward;
  }
  return sent;
}

void check_sent_bytes(const std::string& config, int length, int size) {
  CAPTURE(config);
  const Topology topology = topology_with(config, length);
  const ModelSpec whole = one_component_a_layer(describe_model(topology, {}));
  for (const Topology::Parallel& parallel : divisions_of(whole, size)) {
    CAPTURE(static_cast<int>(parallel.sequence_mode));
    const std::vector<SentBytes> declared = declared_sent_bytes(topology, whole, parallel);
    for (const std::vector<SentBytes>& sent : count_sent_bytes(whole, parallel)) {
      double spare = 0;
      for (size_t layer = 0; layer < sent.size(); ++layer) {
        CAPTURE(layer);
        CHECK(sent[layer].forward == declared[layer].forward);
        if (!whole.lora) CHECK(sent[layer].backward == declared[layer].backward);
        spare += declared[layer].backward - sent[layer].backward;
      }
      // Under LoRA the backward skips collectives for frozen weights and their inputs.
      CHECK(spare >= 0);
    }
  }
}

TEST_CASE("each component sends the bytes that it declares") {
  for (const std::string& config : model_variants()) check_sent_bytes(config, 32, 2);
  // More workers than key heads, and tensors that are too large to all-reduce in one round.
  check_sent_bytes(small_qwen3, 1024, 4);
}

TEST_CASE("two tensor workers that shard the rows each save half of a block's activations") {
  const auto saved_bytes = [](const ModelSpec& spec, const Context& context) {
    const WholeModel model(spec);
    const Values inputs = model.layers[0]->forward(model.microbatch({{0, 16}}), context).outputs;
    const Values outputs = model.layers[1]->forward(inputs, context).outputs;
    return measure(*model.layers[1], inputs, outputs, context).saved_bytes;
  };
  const ModelSpec whole = describe(small_llama);
  FakeProcessGroup group(0, 2);
  for (const auto mode : {SequenceMode::SplitGather, SequenceMode::Ring}) {
    CHECK(2 * saved_bytes(tensor_part(whole, 0, 2),
                          {.tensor_group = &group, .sequence_mode = mode}) ==
          saved_bytes(whole, {}));
  }
}

}  // namespace
}  // namespace actorpp::testing
