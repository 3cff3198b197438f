#include "spec/families/llama.hpp"

#include <fmt/format.h>

namespace actorpp {
namespace {

AttentionSpec read_llama_attention(Config& config, const LlamaDefaults& defaults, int64_t width,
                                   double deviation) {
  const int64_t heads = config.size("num_attention_heads", 32);
  const int64_t key_heads = config.size("num_key_value_heads", heads);
  if (!defaults.head_width) {
    require_multiple(config, "hidden_size", width, "num_attention_heads", heads);
  }
  require_multiple(config, "num_attention_heads", heads, "num_key_value_heads", key_heads);
  const int64_t head_width =
      config.size("head_dim", defaults.head_width.value_or(width / heads), max_width / heads);
  if (head_width % 2 != 0) {
    config.refuse(
        config.has("head_dim") ? "head_dim" : "hidden_size",
        fmt::format("heads would be {} wide, and rotary positions need an even width", head_width));
  }
  AttentionSpec attention{.heads = heads,
                          .key_heads = key_heads,
                          .head_width = head_width,
                          .input = {width,
                                    {{"self_attn.q_proj", heads * head_width, deviation},
                                     {"self_attn.k_proj", key_heads * head_width, deviation},
                                     {"self_attn.v_proj", key_heads * head_width, deviation}}},
                          .output = {heads * head_width, {{"self_attn.o_proj", width, deviation}}},
                          .scale = inverse_root(head_width)};
  attention.dropout = config.probability("attention_dropout", 0);
  attention.rotary = read_rotary(
      config, head_width, config.size("max_position_embeddings", defaults.max_positions, INT32_MAX),
      defaults.rotary);
  return attention;
}

Architecture read_llama(Config& config, std::optional<bool> separate_head) {
  config.allow_integers({"pretraining_tp"});
  LlamaModules model = read_llama_modules(
      config, {.vocabulary = 32000, .intermediate = 11008, .max_positions = 2048}, separate_head);
  model.attention.input.bias = model.attention.output.bias = config.flag("attention_bias", false);
  model.mlp.input.bias = model.mlp.output.bias = config.flag("mlp_bias", false);
  return model.assemble();
}

}  // namespace

LlamaModules read_llama_modules(Config& config, const LlamaDefaults& defaults,
                                std::optional<bool> separate_head) {
  const int64_t vocabulary = config.size("vocab_size", defaults.vocabulary, max_table_rows);
  const int64_t width = config.size("hidden_size", 4096);
  const int64_t inner = config.size("intermediate_size", defaults.intermediate);
  const double deviation = config.positive("initializer_range", 0.02);
  LlamaModules model;
  model.embedding = {"model.embed_tokens", vocabulary, width, deviation};
  model.embedding.tied = read_tied_head(config, false, separate_head);
  model.norm.width = width;
  model.norm.epsilon = config.non_negative("rms_norm_eps", 1e-6);
  model.attention = read_llama_attention(config, defaults, width, deviation);
  model.mlp = gated_mlp("mlp", model.embedding, inner);
  model.mlp.nonlinearity = read_nonlinearity(config, defaults.activation_key,
                                             config.text(defaults.activation_key, "silu"));
  model.blocks = static_cast<int>(config.size("num_hidden_layers", 32, max_blocks));
  if (config.has("pad_token_id")) {
    // A negative id counts from the end, as in torch.nn.Embedding.
    const int64_t id = config.integer("pad_token_id", 0, -vocabulary, vocabulary - 1);
    model.embedding.padding_row = id < 0 ? id + vocabulary : id;
  }
  return model;
}

MlpSpec gated_mlp(const std::string& module, const EmbeddingSpec& embedding, int64_t inner) {
  const int64_t width = embedding.width;
  const double deviation = embedding.deviation;
  return {
      {width, {{module + ".gate_proj", inner, deviation}, {module + ".up_proj", inner, deviation}}},
      {inner, {{module + ".down_proj", width, deviation}}}};
}

void LlamaModules::add_head_norms() {
  attention.query_norm = norm.named("self_attn.q_norm");
  attention.query_norm->width = attention.head_width;
  attention.key_norm = attention.query_norm->named("self_attn.k_norm");
}

Architecture LlamaModules::assemble(const std::function<void(int, BlockSpec&)>& adjust) const {
  Architecture model{.layers = {embedding}, .optional_prefix = "model."};
  for (int block = 0; block < blocks; ++block) {
    model.layers.emplace_back(BlockSpec{fmt::format("model.layers.{}", block),
                                        {{norm.named("input_layernorm"), attention},
                                         {norm.named("post_attention_layernorm"), mlp}}});
    if (adjust) adjust(block, std::get<BlockSpec>(model.layers.back()));
  }
  model.layers.emplace_back(HeadSpec{norm.named("model.norm"), lm_head(embedding)});
  return model;
}

Family llama_family() {
  return {"llama", "LlamaForCausalLM", {"q_proj", "v_proj"}, 1, 2, read_llama};
}

}  // namespace actorpp
