#include <algorithm>

#include "dsl/parallel.hpp"
#include "spec/architecture.hpp"
#include "spec/gpu_blocks.hpp"
#include "spec/layers.hpp"
#include "spec/lora.hpp"
#include "spec/precision.hpp"

namespace actorpp {
namespace {

// Arithmetic for each element, where no matrix product dominates.
constexpr double elementwise_flops = 4;

/// Walks the layers in order as src/models runs them, and counts the work and what the tape holds.
/// Widths are in elements for each token. "Flows" means that a value needs a gradient.
class LoadCounter {
 public:
  LoadCounter(const ModelSpec& spec, int64_t seq_len, const Topology::Parallel& parallel)
      : spec_(spec),
        model_(*spec.architecture),
        lora_(spec.lora),
        seq_len_(seq_len),
        tokens_((seq_len + parallel.sequence - 1) / parallel.sequence),
        key_rows_(parallel.sequence_mode == Topology::SequenceMode::RingAttention ? tokens_ / 4
                                                                                  : seq_len),
        residual_workers_(dsl::is_within_tensor_group(parallel.sequence_mode) ? parallel.tensor
                                                                              : 1),
        key_heads_(parallel.sequence_mode == Topology::SequenceMode::AllToAll
                       ? std::max<int64_t>(model_.key_heads, parallel.sequence)
                       : model_.key_heads) {}

  LayerLoad count(const LayerPlace& place) {
    load_ = {};
    in_block_ = place.kind == LayerKind::Block;
    if (place.kind == LayerKind::Block) block(place);
    if (place.kind == LayerKind::Bridge) {
      norm();
      memory_flows_ = hidden_flows_;
    }
    if (place.kind == LayerKind::Embedding || place.kind == LayerKind::Bridge) embedding();
    if (place.kind == LayerKind::Head) head();
    if (place.kind != LayerKind::Head) output(place);
    for (Temporaries& each : load_.temporaries) each.sample_bytes -= load_.saved_bytes;
    return load_;
  }

 private:
  int64_t bytes(int64_t width) const { return tokens_ * width * activation_bytes(spec_); }
  int64_t fp32_bytes(int64_t width) const { return tokens_ * width * int64_t{sizeof(float)}; }
  /// Of the residual stream, and of what else a team's members keep only their own rows of.
  int64_t own_rows(int64_t size) const {
    return (size + residual_workers_ - 1) / residual_workers_;
  }
  double flops(double per_token) const { return static_cast<double>(tokens_) * per_token; }
  bool trained() const { return !lora_; }

  /// Notes a moment of the backward. What the layer saves from here on has been freed by then, so
  /// `count` takes that off at the layer's end.
  void temporaries(Temporaries taken) {
    taken.sample_bytes += load_.saved_bytes + own_rows(bytes(model_.width));
    load_.temporaries.push_back(taken);
  }

  void elementwise(int64_t width, bool flows) {
    load_.forward_flops += flops(elementwise_flops * static_cast<double>(width));
    if (flows) load_.backward_input_flops += flops(elementwise_flops * static_cast<double>(width));
  }

  void product(int64_t inputs, int64_t outputs, bool flows, bool learns) {
    const double work = flops(2.0 * static_cast<double>(inputs) * static_cast<double>(outputs));
    load_.forward_flops += work;
    if (flows) load_.backward_input_flops += work;
    if (learns) load_.backward_weight_flops += work;
  }

  void embedding() {
    hidden_flows_ = trained();
    load_.forward_flops += flops(static_cast<double>(model_.width));
    if (!trained()) return;
    load_.backward_weight_flops += flops(static_cast<double>(model_.width));
    load_.queued_bytes += bytes(model_.width);
    temporaries({.sample_bytes = fp32_bytes(model_.width)});
  }

  void norm() {
    elementwise(own_rows(model_.width), hidden_flows_);
    const int64_t statistics = model_.normalization == Normalization::Layer ? 2 : 1;
    if (hidden_flows_) load_.saved_bytes += own_rows(bytes(model_.width) + fp32_bytes(statistics));
  }

  /// Whether the output flows. `input_saved`: an earlier step holds the input already.
  bool linear(const std::string& prefix, const LinearShape& shape, bool flows,
              bool input_saved = false) {
    product(shape.inputs, shape.outputs(), flows, trained());
    const bool in_fp8 = in_block_ && runs_in_fp8(spec_, shape);
    if (in_fp8) {
      load_.fp8_weights += shape.inputs * shape.outputs();
      load_.fp8_flops += flops(2.0 * static_cast<double>(shape.inputs * shape.outputs()));
      // A gradient is scaled, cast and transposed, and the weights' gradient comes in fp32.
      temporaries(
          {.sample_bytes = 2 * bytes(shape.outputs()) + tokens_ * (shape.outputs() + shape.inputs),
           .fixed_bytes = (trained() ? 4 : 2) * shape.inputs * shape.outputs()});
    }
    // Delayed scaling peaks in its first step, which is in bf16.
    if (in_fp8 && trained() && spec_.fp8.recipe == Topology::Fp8::Recipe::Current) {
      // Gathered rows are saved as they came, and quantized again in W.
      const bool gathered = residual_workers_ > 1 && !shape.portion;
      const int64_t input_bytes = gathered ? bytes(shape.inputs) : tokens_ * shape.inputs;
      load_.saved_bytes += gathered ? own_rows(input_bytes) : input_bytes;
      load_.queued_bytes += input_bytes + tokens_ * shape.outputs();
      if (shape.bias) load_.queued_bytes += bytes(shape.outputs());
      return true;
    }
    int64_t adapters = 0;
    for (const Projection& part : shape.parts) {
      if (!adapts(lora_, prefix + part.module)) continue;
      ++adapters;
      product(shape.inputs, lora_->rank, flows, true);
      product(lora_->rank, part.outputs, true, true);
    }
    if (!trained() && adapters == 0) return flows;

    const bool copied = adapters > 0 && lora_->dropout > 0;
    const int64_t inputs = shape.inputs * (copied ? adapters : 1);
    const int64_t low = adapters > 0 ? adapters * lora_->rank : 0;
    const int64_t input_bytes = input_saved && !copied ? 0 : bytes(inputs);
    // A linear that reads the residual stream gathers its rows again for W.
    load_.saved_bytes +=
        bytes(low) + (shape.portion || copied ? input_bytes : own_rows(input_bytes));
    load_.queued_bytes += bytes(inputs + 2 * low + shape.outputs());
    return true;
  }

  /// As src/ops/cuda/ calls LibTorch's operators.
  Temporaries attention_temporaries(bool to_itself) const {
    const int64_t queries = model_.heads * model_.head_width;
    // The gradients twice, with a key head for each query head, and the queries' in fp32.
    Temporaries taken{.sample_bytes = bytes(5 * queries + 4 * key_heads_ * model_.head_width) +
                                      fp32_bytes(queries)};
    const bool biased = to_itself && model_.relative_positions;
    const bool drops = model_.dropout.attention > 0;
    if (!biased && !drops) return taken;
    // For each score: the mask and its gradient, or two int32 numbers while dropout is drawn.
    const int64_t value = activation_bytes(spec_);
    const int64_t mask = (drops ? 2 : 1) * value;
    const int64_t score =
        std::max<int64_t>({drops ? 8 : 0, drops ? 1 + mask : 0, biased ? 2 * mask : 0});
    taken.blocked_bytes = score * model_.heads * tokens_ * key_rows_;
    taken.block_bytes = score * attention_block_scores;
    return taken;
  }

  void attention(const std::string& prefix, const SublayerShape& shape, bool causal) {
    norm();
    bool flows = linear(prefix, shape.input, hidden_flows_);
    if (shape.memory && linear(prefix, *shape.memory, memory_flows_)) flows = true;

    const int64_t queries = model_.heads * model_.head_width;
    const double keys_seen = causal ? static_cast<double>(seq_len_ + 1) / 2 : seq_len_;
    const double work = flops(4 * keys_seen * static_cast<double>(queries));
    load_.forward_flops += work;
    if (flows) {
      load_.backward_input_flops += 2 * work;
      load_.saved_bytes +=
          bytes(2 * queries + 2 * key_heads_ * model_.head_width) + fp32_bytes(model_.heads);
    }
    temporaries(attention_temporaries(!shape.memory));
    if (linear(prefix, shape.output, flows, flows)) hidden_flows_ = true;
  }

  void feed_forward(const std::string& prefix, const SublayerShape& shape) {
    norm();
    const bool flows = linear(prefix, shape.input, hidden_flows_);
    elementwise(shape.input.outputs(), flows);
    if (flows) load_.saved_bytes += bytes(shape.input.outputs());
    // The activation's gradient, and if it is gated four products and their concatenation.
    const int64_t inner = shape.output.inputs;
    temporaries({.sample_bytes = bytes((model_.gated ? 7 : 2) * inner)});
    if (model_.dropout.activation > 0)
      temporaries({.sample_bytes = bytes(inner) + 2 * fp32_bytes(inner)});
    hidden_flows_ = linear(prefix, shape.output, flows);
  }

  void block(const LayerPlace& place) {
    const StackShape& stack = model_.stack(place);
    const std::string prefix = model_.block_prefix(place);
    attention(prefix, stack.attention, !place.in_encoder);
    if (stack.cross_attention) attention(prefix, *stack.cross_attention, false);
    feed_forward(prefix, stack.feed_forward);
  }

  void head() {
    norm();
    const bool flows = linear("", model_.head_shape(), hidden_flows_);
    elementwise(model_.vocabulary, false);
    if (flows) load_.saved_bytes += bytes(model_.vocabulary);
    // The log-probabilities, and the logits in fp32 unless they are so already.
    const int64_t copies = spec_.precision == Topology::Precision::Fp32 ? 1 : 2;
    temporaries({.blocked_bytes = copies * fp32_bytes(model_.vocabulary),
                 .block_bytes = copies * loss_block_logits * int64_t{sizeof(float)}});
  }

  void output(const LayerPlace& place) {
    const bool block = place.kind == LayerKind::Block;
    const bool last = block && place.block == model_.stack(place).blocks - 1;
    const int64_t ids = place.in_encoder ? 2 : 1;  // the targets, and the decoder's tokens
    int64_t others = tokens_ * ids * int64_t{sizeof(int64_t)};
    if (model_.relative_positions && block && !last) others += bytes(2 * model_.heads);
    const int64_t streams = model_.encoder && !place.in_encoder && !last ? 2 : 1;
    load_.output_bytes = streams * own_rows(bytes(model_.width)) + others;
    // In fp8 a row has one more byte, its scale.
    load_.sent_bytes = spec_.fp8.communication
                           ? streams * own_rows(tokens_ * (model_.width + 1)) + others
                           : load_.output_bytes;
  }

  const ModelSpec& spec_;
  const Architecture& model_;
  const std::optional<Topology::Lora>& lora_;
  int64_t seq_len_;
  int64_t tokens_;    // those of a sample that this worker computes
  int64_t key_rows_;  // for each of those, in one call of attention; a ring pairs halves
  int64_t residual_workers_;
  int64_t key_heads_;  // each member of an all-to-all needs one at least
  bool in_block_ = false;
  bool hidden_flows_ = false;
  bool memory_flows_ = false;
  LayerLoad load_;
};

}  // namespace

void estimate_loads(ModelSpec& spec, int64_t seq_len) {
  const Architecture& model = *spec.architecture;
  LoadCounter counter(spec, seq_len, {});
  std::vector<int> originals;
  for (int layer = 0; layer < model.layers(); ++layer) {
    LayerSpec& own = spec.layers[layer];
    own.load = counter.count(model.place(layer));
    const auto twin = std::ranges::find_if(originals, [&](int other) {
      return spec.layers[other].kind == own.kind && spec.layers[other].load == own.load;
    });
    own.twin = twin == originals.end() ? originals.emplace_back(layer) : *twin;
  }
}

void divide_loads(ModelSpec& part, const Topology::Parallel& parallel) {
  const Architecture& model = *part.architecture;
  LoadCounter counter(part, model.sample_tokens, parallel);
  for (int layer = 0; layer < model.layers(); ++layer) {
    part.layers[layer].load = counter.count(model.place(layer));
  }
}

}  // namespace actorpp
