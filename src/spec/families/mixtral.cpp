#include "spec/families/experts.hpp"

namespace actorpp {
namespace {

Architecture read_mixtral(Config& config, std::optional<bool> separate_head) {
  config.set_defaults(R"({"num_key_value_heads": 8, "rms_norm_eps": 1e-5})");
  config.require("router_jitter_noise", 0.0);
  config.rename("num_experts", "num_local_experts");
  LlamaDefaults defaults{.vocabulary = 32000, .intermediate = 14336, .max_positions = 131072};
  defaults.rotary.theta = 1e6;
  LlamaModules model = read_llama_modules(config, defaults, separate_head);
  model.attention.window = config.size_or_none("sliding_window", 0, INT32_MAX);
  MoeSpec moe =
      read_experts(config, model, {"num_local_experts", 8, 2, "intermediate_size", 14336});
  moe.router.published_module = "block_sparse_moe.gate";
  moe.experts.published_as = {"block_sparse_moe.experts.{}.w1.weight",
                              "block_sparse_moe.experts.{}.w3.weight",
                              "block_sparse_moe.experts.{}.w2.weight"};
  return model.assemble([&](int /*index*/, BlockSpec& block) { block.sublayers[1].branch = moe; });
}

}  // namespace

Family mixtral_family() {
  return {"mixtral", "MixtralForCausalLM", {"q_proj", "v_proj"}, 1, 2, read_mixtral};
}

}  // namespace actorpp
