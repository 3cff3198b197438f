#include <fmt/format.h>

#include "spec/families/experts.hpp"

namespace actorpp {
namespace {

constexpr double latent_epsilon = 1e-6;  // whatever rms_norm_eps is

LatentAttentionSpec read_latent_attention(Config& config, const LlamaModules& model) {
  const int64_t heads = model.attention.heads;
  LatentAttentionSpec attention{
      .heads = heads, .rotary = *model.attention.rotary, .dropout = model.attention.dropout};
  attention.unrotated_width = config.size("qk_nope_head_dim", 128, max_width / heads);
  attention.value_width = config.size("v_head_dim", 128, max_width / heads);
  attention.interleaved = config.flag("rope_interleave", true);
  const int64_t query_width = attention.unrotated_width + attention.rotary.width;
  config.erase("qk_head_dim");
  const double weight = config.non_negative("rope_scaling.mscale_all_dim", 0);
  attention.scale =
      inverse_root(query_width) * std::pow(yarn_amplitude(attention.rotary.factor, weight), 2);

  const int64_t width = model.embedding.width;
  const int64_t query_rank = config.size_or_none("q_lora_rank", 1536, max_width);
  const int64_t key_rank = config.size("kv_lora_rank", 512);
  const auto projection = [&](const std::string& name, int64_t outputs) {
    return Projection{"self_attn." + name, outputs, model.embedding.deviation};
  };
  attention.down.inputs = width;
  attention.queries = {width, {projection("q_proj", heads * query_width)}};
  if (query_rank > 0) {
    attention.down.parts = {projection("q_a_proj", query_rank)};
    attention.query_norm = NormSpec{"self_attn.q_a_layernorm", query_rank, latent_epsilon};
    attention.queries = {query_rank, {projection("q_b_proj", heads * query_width)}};
  }
  attention.down.parts.push_back(
      projection("kv_a_proj_with_mqa", key_rank + attention.rotary.width));
  attention.key_norm = {"self_attn.kv_a_layernorm", key_rank, latent_epsilon};
  attention.keys_values = {
      key_rank,
      {projection("kv_b_proj", heads * (attention.unrotated_width + attention.value_width))}};
  attention.output = {heads * attention.value_width, {projection("o_proj", width)}};
  attention.down.bias = attention.output.bias = config.flag("attention_bias", false);
  return attention;
}

Architecture read_deepseek_v3(Config& config, std::optional<bool> separate_head) {
  config.set_defaults(R"({"hidden_size": 7168, "num_hidden_layers": 61, "num_attention_heads": 128,
      "routed_scaling_factor": 2.5, "n_group": 8, "topk_group": 4, "first_k_dense_replace": 3})");
  config.allow_integers({"pretraining_tp", "qk_head_dim"});
  const int64_t heads = config.size("num_attention_heads", 128);
  if (!config.overridden("num_key_value_heads")) config.set("num_key_value_heads", heads);
  config.require("num_key_value_heads", heads);
  // transformers takes the rotation's width from head_dim.
  const int64_t rotated = config.size("qk_rope_head_dim", 64, max_width / heads);
  if (rotated % 2 != 0)
    config.refuse("qk_rope_head_dim", fmt::format("must be even, not {}", rotated));
  config.set("head_dim", rotated);
  const LlamaModules model = read_llama_modules(
      config,
      {.vocabulary = 129280, .intermediate = 18432, .max_positions = 4096, .head_width = rotated},
      separate_head);
  const LatentAttentionSpec attention = read_latent_attention(config, model);
  const MoeSpec moe = read_deepseek_experts(config, model);
  const int64_t dense = read_dense_blocks(config);
  return model.assemble([&](int index, BlockSpec& block) {
    block.sublayers[0].branch = attention;
    if (index >= dense) block.sublayers[1].branch = moe;
  });
}

}  // namespace

Family deepseek_v3_family() {
  return {"deepseek_v3",   "DeepseekV3ForCausalLM", {"q_proj", "q_b_proj", "kv_b_proj"}, 0, 1,
          read_deepseek_v3};
}

}  // namespace actorpp
