#include "spec/families/experts.hpp"

namespace actorpp {
namespace {

Architecture read_gpt_oss(Config& config, std::optional<bool> separate_head) {
  config.set_defaults(R"({"hidden_size": 2880, "num_hidden_layers": 36, "num_attention_heads": 64,
      "num_key_value_heads": 8, "rms_norm_eps": 1e-5})");
  if (!config.has("rope_parameters") && !config.has("rope_scaling")) {
    config.set("rope_scaling", nlohmann::json::parse(R"({"rope_type": "yarn", "factor": 32.0,
        "truncate": false, "original_max_position_embeddings": 4096})"));
  }
  config.rename("num_experts", "num_local_experts");
  config.allow_integers({"experts_per_token", "initial_context_length"});
  LlamaDefaults defaults{
      .vocabulary = 201088, .intermediate = 2880, .max_positions = 131072, .head_width = 64};
  defaults.rotary.theta = 150000;
  defaults.rotary.names_type = true;
  LlamaModules model = read_llama_modules(config, defaults, separate_head);
  AttentionSpec& attention = model.attention;
  attention.input.bias = attention.output.bias = config.flag("attention_bias", true);
  attention.sinks = "self_attn.sinks";

  MoeSpec moe =
      read_experts(config, model, {"num_local_experts", 128, 4, "intermediate_size", 2880});
  moe.router.module = "mlp.router";
  moe.router.bias = true;
  moe.experts.published_as.clear();
  ExpertsSpec::Clamped& clamped = moe.experts.clamped.emplace();
  clamped.alpha = config.positive("swiglu_alpha", 1.702);
  clamped.limit = config.positive("swiglu_limit", 7);

  const std::vector<bool> slides = read_layer_types(config, model.blocks, "sliding_attention",
                                                    [](int block) { return block % 2 == 0; });
  const int64_t window = config.size("sliding_window", 128, INT32_MAX);
  return model.assemble([&](int index, BlockSpec& block) {
    attention_of(block).window = slides[index] ? window : 0;
    block.sublayers[1].branch = moe;
  });
}

}  // namespace

Family gpt_oss_family() {
  return {"gpt_oss", "GptOssForCausalLM", {"q_proj", "v_proj"}, {}, {}, read_gpt_oss};
}

}  // namespace actorpp
