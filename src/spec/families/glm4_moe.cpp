#include "spec/families/experts.hpp"

namespace actorpp {
namespace {

Architecture read_glm4_moe(Config& config, std::optional<bool> separate_head) {
  config.set_defaults(R"({"num_hidden_layers": 46, "num_attention_heads": 96,
      "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "moe_intermediate_size": 1408,
      "n_routed_experts": 128, "first_k_dense_replace": 1})");
  LlamaDefaults defaults{.vocabulary = 151552, .intermediate = 10944, .max_positions = 131072};
  defaults.head_width = config.size("hidden_size", 4096) / config.size("num_attention_heads", 96);
  defaults.rotary.partial = 0.5;
  LlamaModules model = read_llama_modules(config, defaults, separate_head);
  model.attention.input.bias = config.flag("attention_bias", false);
  if (config.flag("use_qk_norm", false)) model.add_head_norms();
  const MoeSpec moe = read_deepseek_experts(config, model);
  const int64_t dense = read_dense_blocks(config);
  return model.assemble([&](int index, BlockSpec& block) {
    if (index >= dense) block.sublayers[1].branch = moe;
  });
}

}  // namespace

Family glm4_moe_family() {
  return {"glm4_moe", "Glm4MoeForCausalLM", {"q_proj", "v_proj"}, {}, {}, read_glm4_moe};
}

}  // namespace actorpp
