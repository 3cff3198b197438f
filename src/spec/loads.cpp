#include <algorithm>

#include "spec/architecture.hpp"
#include "spec/layers.hpp"
#include "spec/lora.hpp"

namespace actorpp {
namespace {

// Arithmetic for each element, where no matrix product dominates.
constexpr double elementwise_flops = 4;

/// Walks the layers in order as src/models runs them, and counts the work and what the tape holds.
/// Widths are in floats for each token. "Flows" means that a value needs a gradient.
class LoadCounter {
 public:
  LoadCounter(const ModelSpec& spec, int64_t seq_len)
      : model_(*spec.architecture), lora_(spec.lora), tokens_(seq_len) {}

  LayerLoad count(const LayerPlace& place) {
    load_ = {};
    if (place.kind == LayerKind::Block) block(place);
    if (place.kind == LayerKind::Bridge) {
      norm();
      memory_flows_ = hidden_flows_;
    }
    if (place.kind == LayerKind::Embedding || place.kind == LayerKind::Bridge) embedding();
    if (place.kind == LayerKind::Head) head();
    load_.output_bytes = output_bytes(place);
    return load_;
  }

 private:
  int64_t bytes(int64_t width) const { return tokens_ * width * int64_t{sizeof(float)}; }
  double flops(double per_token) const { return static_cast<double>(tokens_) * per_token; }
  bool trained() const { return !lora_; }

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
  }

  void norm() {
    elementwise(model_.width, hidden_flows_);
    const int64_t statistics = model_.normalization == Normalization::Layer ? 2 : 1;
    if (hidden_flows_) load_.saved_bytes += bytes(model_.width + statistics);
  }

  /// Whether the output flows. `input_saved`: an earlier step holds the input already.
  bool linear(const std::string& prefix, const LinearShape& shape, bool flows,
              bool input_saved = false) {
    product(shape.inputs, shape.outputs(), flows, trained());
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
    load_.saved_bytes += bytes(low + (input_saved && !copied ? 0 : inputs));
    load_.queued_bytes += bytes(inputs + 2 * low + shape.outputs());
    return true;
  }

  void attention(const std::string& prefix, const SublayerShape& shape, bool causal) {
    norm();
    bool flows = linear(prefix, shape.input, hidden_flows_);
    if (shape.memory && linear(prefix, *shape.memory, memory_flows_)) flows = true;

    const int64_t queries = model_.heads * model_.head_width;
    const double keys_seen = causal ? static_cast<double>(tokens_ + 1) / 2 : tokens_;
    const double work = flops(4 * keys_seen * static_cast<double>(queries));
    load_.forward_flops += work;
    if (flows) {
      load_.backward_input_flops += 2 * work;
      load_.saved_bytes +=
          bytes(2 * queries + 2 * model_.key_heads * model_.head_width + model_.heads);
    }
    if (linear(prefix, shape.output, flows, flows)) hidden_flows_ = true;
  }

  void feed_forward(const std::string& prefix, const SublayerShape& shape) {
    norm();
    const bool flows = linear(prefix, shape.input, hidden_flows_);
    elementwise(shape.input.outputs(), flows);
    if (flows) load_.saved_bytes += bytes(shape.input.outputs());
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
  }

  int64_t output_bytes(const LayerPlace& place) const {
    if (place.kind == LayerKind::Head) return 0;
    const bool block = place.kind == LayerKind::Block;
    const bool last = block && place.block == model_.stack(place).blocks - 1;
    const int64_t ids = place.in_encoder ? 2 : 1;  // the targets, and the decoder's tokens
    int64_t width = model_.width + ids * int64_t{sizeof(int64_t) / sizeof(float)};
    if (model_.encoder && !place.in_encoder && !last) width += model_.width;
    if (model_.relative_positions && block && !last) width += 2 * model_.heads;
    return bytes(width);
  }

  const Architecture& model_;
  const std::optional<Topology::Lora>& lora_;
  int64_t tokens_;
  bool hidden_flows_ = false;
  bool memory_flows_ = false;
  LayerLoad load_;
};

}  // namespace

void estimate_loads(ModelSpec& spec, int64_t seq_len) {
  const Architecture& model = *spec.architecture;
  LoadCounter counter(spec, seq_len);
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

}  // namespace actorpp
