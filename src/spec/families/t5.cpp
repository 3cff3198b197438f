#include <fmt/format.h>

#include <string_view>

#include "spec/families/family.hpp"

namespace actorpp {
namespace {

// `norm` gives the model's width, and its initial weight is the factor on every deviation.
double t5_deviation(const NormSpec& norm, int64_t fan_in) {
  return norm.initial * inverse_root(fan_in);
}

BlockSpec::Sublayer read_t5_mlp(Config& config, const NormSpec& norm, int position,
                                double dropout) {
  constexpr std::string_view gated = "gated-";
  const std::string kind = config.text("feed_forward_proj", "relu");
  const std::string name =
      kind == "gated-gelu" ? "gelu_new" : kind.substr(kind.starts_with(gated) ? gated.size() : 0);
  // transformers saves what it derived from feed_forward_proj, and lets that win when it loads.
  for (const char* derived : {"is_gated_act", "dense_act_fn"}) {
    if (config.overridden("feed_forward_proj") && !config.overridden(derived)) {
      config.erase(derived);
    }
  }
  const std::string layer = fmt::format("layer.{}.", position);
  const std::string module = layer + "DenseReluDense.";
  const int64_t inner = config.size("d_ff", 2048);
  const double deviation = t5_deviation(norm, norm.width);
  MlpSpec mlp{.input = {norm.width, {{module + "wi", inner, deviation}}},
              .output = {inner, {{module + "wo", norm.width, t5_deviation(norm, inner)}}},
              .dropout = dropout};
  mlp.output.allows_nf4 = false;  // transformers keeps it from bitsandbytes
  mlp.nonlinearity =
      read_nonlinearity(config, config.has("dense_act_fn") ? "dense_act_fn" : "feed_forward_proj",
                        config.text("dense_act_fn", name));
  if (config.flag("is_gated_act", kind.starts_with(gated))) {
    mlp.input.parts = {{module + "wi_0", inner, deviation}, {module + "wi_1", inner, deviation}};
  }
  return {norm.named(layer + "layer_norm"), mlp};
}

/// `attention` has everything but its linears.
BlockSpec::Sublayer t5_attention(AttentionSpec attention, const NormSpec& norm, bool cross) {
  const std::string layer = cross ? "layer.1." : "layer.0.";
  const std::string module = layer + (cross ? "EncDecAttention." : "SelfAttention.");
  const int64_t width = norm.width;
  const int64_t inner = attention.heads * attention.head_width;
  const Projection query{module + "q", inner, t5_deviation(norm, width * attention.head_width)};
  const Projection key{module + "k", inner, t5_deviation(norm, width)};
  const Projection value{module + "v", inner, key.deviation};
  attention.input = cross ? LinearSpec{width, {query}} : LinearSpec{width, {query, key, value}};
  attention.output = {inner, {{module + "o", width, t5_deviation(norm, inner)}}};
  if (cross) attention.memory = LinearSpec{width, {key, value}};
  attention.relative_bias = !cross;
  attention.causal &= !cross;
  return {norm.named(layer + "layer_norm"), attention};
}

RelativeBiasSpec read_relative_bias(Config& config, int64_t heads, double deviation) {
  const int64_t buckets = config.integer("relative_attention_num_buckets", 32, 4, max_width);
  const int64_t distance = config.size("relative_attention_max_distance", 128);
  if (distance <= buckets / 2) {
    config.refuse("relative_attention_max_distance",
                  fmt::format("{} must be above half of relative_attention_num_buckets = {}",
                              distance, buckets));
  }
  return {"layer.0.SelfAttention.relative_attention_bias", heads, buckets, distance, deviation};
}

void add_t5_stack(Config& config, Architecture& model, const NormSpec& norm, bool decoder,
                  int64_t blocks) {
  const double dropout = model.embedding().dropout;
  const int64_t heads = config.size("num_heads", 8);
  AttentionSpec attention{
      .heads = heads, .key_heads = heads, .causal = decoder, .dropout = dropout};
  attention.head_width = config.size("d_kv", 64, max_width / heads);
  BlockSpec block{.sublayers = {t5_attention(attention, norm, /*cross=*/false)},
                  .dropout = dropout};
  block.relative_bias = read_relative_bias(config, heads, t5_deviation(norm, norm.width));
  block.relative_bias->bidirectional = !decoder;
  if (decoder) block.sublayers.push_back(t5_attention(attention, norm, /*cross=*/true));
  block.sublayers.push_back(read_t5_mlp(config, norm, decoder ? 2 : 1, dropout));
  for (int index = 0; index < blocks; ++index) {
    block.name = fmt::format("{}.block.{}", decoder ? "decoder" : "encoder", index);
    model.layers.emplace_back(block);
    block.relative_bias.reset();
  }
}

// transformers 4 scales the decoder's output if it ties. transformers 5 takes the same key to mean
// scaling alone, unless scale_decoder_outputs is there, and ties unless the stored head differs.
HeadSpec read_t5_head(Config& config, const EmbeddingSpec& embedding, const NormSpec& norm,
                      std::optional<bool> separate_head) {
  const bool scaled =
      config.flag("scale_decoder_outputs", config.flag("tie_word_embeddings", true));
  config.set("scale_decoder_outputs", scaled);
  HeadSpec head{norm.named("decoder.final_layer_norm"), lm_head(embedding), embedding.dropout,
                scaled ? inverse_root(embedding.width) : 1};
  head.logits.tied = read_tied_head(config, true, separate_head) || separate_head == false;
  return head;
}

Architecture read_t5(Config& config, std::optional<bool> separate_head) {
  config.rename("hidden_size", "d_model");
  config.rename("num_attention_heads", "num_heads");
  config.rename("num_hidden_layers", "num_layers");
  config.rename("head_dim", "d_kv");
  config.allow({"n_positions", "output_past"});
  config.allow_flags({"is_decoder"});
  config.non_negative("classifier_dropout", 0);

  NormSpec norm;
  norm.width = config.size("d_model", 512);
  norm.epsilon = config.non_negative("layer_norm_epsilon", 1e-6);
  norm.initial = config.positive("initializer_factor", 1);
  const int64_t vocabulary = config.size("vocab_size", 32128, max_table_rows);
  EmbeddingSpec embedding{"shared", vocabulary, norm.width, norm.initial, /*tied=*/true};
  embedding.aliases = {"encoder.embed_tokens.weight"};
  embedding.dropout = config.probability("dropout_rate", 0.1);
  Architecture model{.layers = {embedding}};
  const int64_t blocks = config.size("num_layers", 6, max_blocks);
  add_t5_stack(config, model, norm, /*decoder=*/false, blocks);
  embedding.module = "decoder.embed_tokens";
  embedding.encoder_norm = norm.named("encoder.final_layer_norm");
  model.layers.emplace_back(embedding);
  add_t5_stack(config, model, norm, /*decoder=*/true,
               config.size("num_decoder_layers", blocks, max_blocks));
  model.layers.emplace_back(read_t5_head(config, embedding, norm, separate_head));
  return model;
}

}  // namespace

Family t5_family() { return {"t5", "T5ForConditionalGeneration", {"q", "v"}, {}, 1, read_t5}; }

}  // namespace actorpp
