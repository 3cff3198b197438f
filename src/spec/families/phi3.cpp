#include "spec/families/llama.hpp"

namespace actorpp {
namespace {

void fuse(LinearSpec& linear, const std::string& module) {
  linear.parts = {{module, linear.outputs(), linear.parts.front().deviation}};
}

Architecture read_phi3(Config& config, std::optional<bool> separate_head) {
  config.set_defaults(R"({"hidden_size": 3072, "rms_norm_eps": 1e-5,
      "original_max_position_embeddings": 4096})");
  const int64_t vocabulary = config.size("vocab_size", 32064, max_table_rows);
  config.set_default("pad_token_id", vocabulary > 32000 ? nlohmann::json(32000) : nlohmann::json());
  config.probability("embd_pdrop", 0);  // transformers does not apply it
  config.require("attention_bias", false);
  LlamaDefaults defaults{.vocabulary = vocabulary, .intermediate = 8192, .max_positions = 4096};
  defaults.rotary = {.partial = 1, .yarn_is_long_rope = true};
  LlamaModules model = read_llama_modules(config, defaults, separate_head);
  fuse(model.attention.input, "self_attn.qkv_proj");
  fuse(model.mlp.input, "mlp.gate_up_proj");
  model.attention.window = config.size_or_none("sliding_window", 0, INT32_MAX);
  const double dropout = config.probability("resid_pdrop", 0);
  return model.assemble([&](int /*index*/, BlockSpec& block) { block.dropout = dropout; });
}

}  // namespace

Family phi3_family() { return {"phi3", "Phi3ForCausalLM", {"qkv_proj"}, 1, 32000, read_phi3}; }

}  // namespace actorpp
