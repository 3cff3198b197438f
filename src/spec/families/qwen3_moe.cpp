#include "spec/families/experts.hpp"

namespace actorpp {
namespace {

Architecture read_qwen3_moe(Config& config, std::optional<bool> separate_head) {
  config.set_defaults(
      R"({"hidden_size": 2048, "num_hidden_layers": 24, "num_key_value_heads": 4})");
  config.rename("num_local_experts", "num_experts");
  config.allow_integers({"sliding_window", "max_window_layers"});
  LlamaModules model = read_llama_modules(
      config, {.vocabulary = 151936, .intermediate = 6144, .max_positions = 32768}, separate_head);
  model.add_head_norms();
  AttentionSpec& attention = model.attention;
  attention.input.bias = attention.output.bias = config.flag("attention_bias", false);
  if (config.flag("use_sliding_window", false)) {
    attention.window = config.size_or_none("sliding_window", 4096, INT32_MAX);
  }
  MoeSpec moe = read_experts(config, model, {"num_experts", 128, 8, "moe_intermediate_size", 768});
  moe.router.normalizes = config.flag("norm_topk_prob", false);

  const int64_t period = config.size("decoder_sparse_step", 1);
  const nlohmann::json dense = config.value("mlp_only_layers");
  if (!dense.is_null() &&
      !(dense.is_array() && std::ranges::all_of(dense, &nlohmann::json::is_number_integer))) {
    config.refuse("mlp_only_layers", "must be a list of layers' numbers, such as [0, 1]");
  }
  return model.assemble([&](int index, BlockSpec& block) {
    if (std::ranges::count(dense, nlohmann::json(index)) > 0 || (index + 1) % period != 0) return;
    block.sublayers[1].branch = moe;
  });
}

}  // namespace

Family qwen3_moe_family() {
  return {"qwen3_moe", "Qwen3MoeForCausalLM", {"q_proj", "v_proj"}, {}, {}, read_qwen3_moe};
}

}  // namespace actorpp
