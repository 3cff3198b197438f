#include "tests/nn/whole_model.hpp"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/tensor.h>

#include <stdexcept>
#include <utility>

#include "base/value_names.hpp"
#include "ops/ops.hpp"
#include "tests/spec/small_models.hpp"

namespace actorpp::testing {
namespace {

at::Tensor slice_of(const WholeModel& model, const std::string& name, at::Tensor BucketView::* of) {
  for (size_t index = 0; index < model.buckets.size(); ++index) {
    for (const ParameterSpec& parameter : model.spec.buckets[index].parameters) {
      if (parameter.name != name) continue;
      return (model.buckets[index].*of)
          .narrow(0, parameter.offset, parameter.elements())
          .view(parameter.shape);
    }
  }
  throw std::out_of_range(name);
}

}  // namespace

std::vector<std::string> model_variants() {
  const std::string lora = "[model.lora]\nrank = 2\nalpha = 3\n";
  const std::string everywhere = lora + "dropout = 0.2\ntargets = [\"all-linear\", \"lm_head\"]\n";
  const std::string linears = lora + "targets = [\"all-linear\"]\n";
  const std::string flan = "feed_forward_proj = \"gated-gelu\"\ntie_word_embeddings = false\n";
  return {small_llama + "attention_bias = true\nmlp_bias = true\nattention_dropout = 0.2\n",
          small_qwen2 + "tie_word_embeddings = true\nhead_dim = 6\n",
          small_qwen3 + "attention_bias = true\n",
          small_gpt2 + "scale_attn_by_inverse_layer_idx = true\n",
          small_t5,
          small_gemma3,
          small_gpt_oss,
          small_deepseek,
          small_qwen3_5_moe,
          small_gpt_oss + linears,
          small_deepseek + linears,
          small_qwen3_5_moe + linears,
          small_t5 + flan + "dropout_rate = 0\n",
          small_llama + lora,
          small_qwen3 + lora,
          small_gpt2 + everywhere,
          small_t5 + flan + everywhere,
          small_t5 + lora + "targets = [\"1.layer.1.EncDecAttention.k\"]\n"};
}

WholeModel::WholeModel(const std::string& config, at::ScalarType type, int seq_len)
    : WholeModel(describe(config, seq_len), type) {}

WholeModel::WholeModel(ModelSpec described, at::ScalarType type)
    : spec(std::move(described)), backwards(spec.layers.size()), caches(spec.layers.size()) {
  for (const BucketSpec& bucket : spec.buckets) {
    const at::Tensor drawn = at::empty({bucket.elements}, at::kFloat);
    ops::fill_normal(drawn, buckets.size(), 0.4);
    const at::Tensor weights = drawn.to(type);
    buckets.push_back({weights, bucket.trainable ? weights.clone().zero_() : at::Tensor()});
  }
  for (const LayerSpec& layer : spec.layers) {
    std::vector<BucketView> own;
    own.reserve(layer.buckets.size());
    for (const int bucket : layer.buckets) own.push_back(buckets[bucket]);
    layers.push_back(make_layer(spec, static_cast<int>(layers.size()), own));
  }
}

Values WholeModel::microbatch(const std::vector<Sample>& samples, bool score_all) const {
  std::vector<int64_t> ids, lengths, decoder_lengths, tokens, decoder_tokens, targets;
  for (const Sample& sample : samples) {
    const auto token = [&](int64_t row) { return (7 * sample.id + row * row) % spec.vocab_size; };
    ids.push_back(sample.id);
    lengths.push_back(sample.length);
    decoder_lengths.push_back(sample.decoder_length);
    for (int64_t row = 0; row < sample.length; ++row) tokens.push_back(token(row));
    for (int64_t row = 0; row < (spec.encoder_decoder ? sample.decoder_length : sample.length);
         ++row) {
      decoder_tokens.push_back(token(row + 2));
      targets.push_back(score_all || row % 4 != 1 ? token(row + 3) : value_names::unscored);
    }
  }
  Values values;
  values.set(value_names::samples, at::tensor(ids));
  values.set(value_names::tokens, at::tensor(tokens));
  values.set(value_names::lengths, at::tensor(lengths));
  values.set(value_names::targets, at::tensor(targets));
  values.set(value_names::loss_scale, at::scalar_tensor(1, at::kDouble));
  if (spec.encoder_decoder) {
    values.set(value_names::decoder_tokens, at::tensor(decoder_tokens));
    values.set(value_names::decoder_lengths, at::tensor(decoder_lengths));
  }
  return values;
}

Values WholeModel::forward(Values values, const Context& context) {
  for (size_t index = 0; index < layers.size(); ++index) {
    Context own = context;
    own.cache = &caches[index];
    ForwardResult result = layers[index]->forward(values, own);
    values = std::move(result.outputs);
    backwards[index] = std::move(result.backward);
  }
  return values;
}

void WholeModel::backward(WeightWork* deferred) {
  Values gradients;
  for (auto one = backwards.rbegin(); one != backwards.rend() && *one; ++one) {
    gradients = (*one)->run(gradients, deferred);
    one->reset();
  }
}

double WholeModel::train(const Values& values, const Context& context) {
  const auto loss = forward(values, context).at(value_names::loss).item<double>();
  backward();
  return loss;
}

at::Tensor WholeModel::weight_of(const std::string& name) const {
  return slice_of(*this, name, &BucketView::weights);
}

at::Tensor WholeModel::gradient_of(const std::string& name) const {
  return slice_of(*this, name, &BucketView::gradient);
}

at::Tensor WholeModel::take_gradients() {
  std::vector<at::Tensor> gradients;
  for (const BucketView& bucket : buckets) {
    if (bucket.gradient.defined()) gradients.push_back(bucket.gradient);
  }
  at::Tensor all = at::cat(gradients);
  for (const at::Tensor& gradient : gradients) gradient.zero_();
  return all;
}

}  // namespace actorpp::testing
