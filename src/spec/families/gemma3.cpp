#include "spec/families/llama.hpp"

namespace actorpp {
namespace {

/// Of the layers with a window. Call it before the others' keys replace rope_parameters.
double read_local_theta(Config& config) {
  const std::string table = "rope_parameters.sliding_attention";
  const std::string older = "rope_local_base_freq";
  config.require(table + ".rope_type", "default");
  const bool in_table = config.has(table + ".rope_theta") && !config.overridden(older);
  config.value(table);
  const double theta = config.positive(in_table ? table + ".rope_theta" : older, 10000);
  config.set(older, theta);
  return theta;
}

Architecture read_gemma3(Config& config, std::optional<bool> separate_head) {
  config.set_defaults(R"({"hidden_size": 2304, "num_hidden_layers": 26, "num_attention_heads": 8,
      "num_key_value_heads": 4, "hidden_activation": "gelu_pytorch_tanh", "pad_token_id": 0,
      "tie_word_embeddings": true})");
  config.require("use_bidirectional_attention", false);
  config.positive("attn_logit_softcapping", 1);  // transformers does not apply it to this family
  config.allow({"cache_implementation", "_sliding_window_pattern"});
  const double local_theta = read_local_theta(config);
  LlamaDefaults defaults{.vocabulary = 262208,
                         .intermediate = 9216,
                         .max_positions = 131072,
                         .head_width = 256,
                         .activation_key = "hidden_activation"};
  defaults.rotary.theta = 1e6;
  defaults.rotary.table = "rope_parameters.full_attention";
  LlamaModules model = read_llama_modules(config, defaults, separate_head);
  model.embedding.scale = static_cast<float>(std::sqrt(model.embedding.width));
  model.norm.initial = 0;
  model.norm.zero_centered = true;
  model.add_head_norms();
  AttentionSpec& attention = model.attention;
  attention.input.bias = attention.output.bias = config.flag("attention_bias", false);
  attention.scale = inverse_root(config.size("query_pre_attn_scalar", 256));

  const int64_t period = config.size("sliding_window_pattern", 6);
  const std::vector<bool> slides =
      read_layer_types(config, model.blocks, "sliding_attention",
                       [&](int block) { return (block + 1) % period != 0; });
  const int64_t window = config.size("sliding_window", 4096, INT32_MAX);
  Architecture gemma = model.assemble([&](int index, BlockSpec& block) {
    block.sublayers[0].post_norm = model.norm.named("post_attention_layernorm");
    block.sublayers[1].norm = model.norm.named("pre_feedforward_layernorm");
    block.sublayers[1].post_norm = model.norm.named("post_feedforward_layernorm");
    if (!slides[index]) return;
    attention_of(block).window = window;
    attention_of(block).rotary = {.theta = local_theta, .width = attention.head_width};
  });
  std::get<HeadSpec>(gemma.layers.back()).soft_cap = config.positive("final_logit_softcapping", 0);
  return gemma;
}

}  // namespace

Family gemma3_family() {
  return {"gemma3_text", "Gemma3ForCausalLM", {"q_proj", "v_proj"}, 2, 1, read_gemma3};
}

}  // namespace actorpp
