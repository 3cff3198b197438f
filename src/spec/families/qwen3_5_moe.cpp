#include "spec/families/experts.hpp"

namespace actorpp {
namespace {

MoeSpec read_gated_shared_experts(Config& config, const LlamaModules& model) {
  config.require("norm_topk_prob", true);
  MoeSpec moe = read_experts(config, model, {"num_experts", 256, 8, "moe_intermediate_size", 512});
  const EmbeddingSpec& embedding = model.embedding;
  moe.shared = gated_mlp("mlp.shared_expert", embedding,
                         config.size("shared_expert_intermediate_size", 512));
  moe.shared_gate = {embedding.width, {{"mlp.shared_expert_gate", 1, embedding.deviation}}};
  moe.shared_gate->allows_fp8 = false;
  return moe;
}

Architecture read_qwen3_5_moe(Config& config, std::optional<bool> separate_head) {
  config.set_defaults(
      R"({"hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2})");
  return read_qwen3_5_model(config, separate_head, read_gated_shared_experts);
}

}  // namespace

Family qwen3_5_moe_family() {
  return {"qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", {"q_proj", "v_proj", "in_proj_qkv"}, {}, {},
          read_qwen3_5_moe};
}

}  // namespace actorpp
