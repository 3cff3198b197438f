#include "spec/families/llama.hpp"

namespace actorpp {
namespace {

constexpr int64_t max_kernel_size = 16;

GatedDeltaSpec read_gated_delta(Config& config, const LlamaModules& model) {
  GatedDeltaSpec delta{.module = "linear_attn", .deviation = model.embedding.deviation};
  delta.key_heads = config.size("linear_num_key_heads", 16);
  delta.value_heads = config.size("linear_num_value_heads", 32);
  require_multiple(config, "linear_num_value_heads", delta.value_heads, "linear_num_key_heads",
                   delta.key_heads);
  delta.key_width = config.size("linear_key_head_dim", 128, max_width / delta.value_heads);
  delta.value_width = config.size("linear_value_head_dim", 128, max_width / delta.value_heads);
  delta.kernel_size = config.size("linear_conv_kernel_dim", 4, max_kernel_size);

  const int64_t width = model.embedding.width;
  const int64_t keys = delta.key_heads * delta.key_width;
  const int64_t values = delta.value_heads * delta.value_width;
  const auto projection = [&](const char* name, int64_t outputs) {
    return Projection{delta.module + name, outputs, delta.deviation};
  };
  delta.input = {width,
                 {projection(".in_proj_qkv", 2 * keys + values), projection(".in_proj_z", values)}};
  delta.rates = {
      width,
      {projection(".in_proj_b", delta.value_heads), projection(".in_proj_a", delta.value_heads)}};
  delta.rates.allows_fp8 = false;  // a decay's error grows with every token
  delta.norm = {delta.module + ".norm", delta.value_width, model.norm.epsilon};
  delta.output = {values, {projection(".out_proj", width)}};
  return delta;
}

Architecture read_qwen3_5(Config& config, std::optional<bool> separate_head) {
  config.set_default("num_key_value_heads", 4);
  return read_qwen3_5_model(config, separate_head, nullptr);
}

}  // namespace

Architecture read_qwen3_5_model(Config& config, std::optional<bool> separate_head,
                                MoeSpec (*read_moe)(Config&, const LlamaModules&)) {
  config.set_default("num_attention_heads", 16);
  config.require("attn_output_gate", true);
  config.require("hidden_act", "silu");
  config.require("mlp_only_layers", nlohmann::json::array());
  config.allow({"mamba_ssm_dtype", "mtp_use_dedicated_embeddings"});
  if (config.has("mtp_num_hidden_layers")) config.set("mtp_num_hidden_layers", 0);  // left out
  LlamaDefaults defaults{
      .vocabulary = 248320, .intermediate = 12288, .max_positions = 32768, .head_width = 256};
  defaults.rotary.partial = 0.25;
  LlamaModules model = read_llama_modules(config, defaults, separate_head);
  model.norm.initial = 0;
  model.norm.zero_centered = true;
  model.add_head_norms();
  AttentionSpec& attention = model.attention;
  attention.input.bias = attention.output.bias = config.flag("attention_bias", false);
  attention.output_gate = true;
  attention.input.parts.front().outputs *= 2;

  const GatedDeltaSpec delta = read_gated_delta(config, model);
  std::optional<MoeSpec> moe;
  if (read_moe != nullptr) moe = read_moe(config, model);
  const int64_t period = config.size("full_attention_interval", 4);
  const std::vector<bool> linear =
      read_layer_types(config, model.blocks, "linear_attention",
                       [&](int block) { return (block + 1) % period != 0; });
  return model.assemble([&](int index, BlockSpec& block) {
    if (linear[index]) block.sublayers[0].branch = delta;
    if (moe) block.sublayers[1].branch = *moe;
  });
}

Family qwen3_5_family() {
  return {"qwen3_5_text", "Qwen3_5ForCausalLM", {"q_proj", "v_proj", "in_proj_qkv"}, {}, {},
          read_qwen3_5};
}

}  // namespace actorpp
