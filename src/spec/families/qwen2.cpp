#include <algorithm>

#include "spec/families/llama.hpp"

namespace actorpp {
namespace {

Architecture read_qwen2(Config& config, std::optional<bool> separate_head) {
  LlamaModules model = read_qwen_modules(config, std::nullopt, separate_head);
  model.attention.input.bias = true;
  return assemble_qwen(config, model);
}

}  // namespace

LlamaModules read_qwen_modules(Config& config, std::optional<int64_t> head_width,
                               std::optional<bool> separate_head) {
  // transformers' default is 32 whatever the heads, which fits no small model.
  const int64_t heads = config.size("num_attention_heads", 32);
  config.set_default("num_key_value_heads", heads % 32 == 0 ? 32 : heads);
  const LlamaDefaults defaults{.vocabulary = 151936,
                               .intermediate = 22016,
                               .max_positions = 32768,
                               .head_width = head_width};
  return read_llama_modules(config, defaults, separate_head);
}

Architecture assemble_qwen(Config& config, const LlamaModules& model) {
  config.allow_integers({"sliding_window", "max_window_layers"});
  const bool enabled = config.flag("use_sliding_window", false);
  const bool listed = config.has("layer_types");
  const int64_t first = enabled ? config.integer("max_window_layers", 28, 0, INT32_MAX) : INT32_MAX;
  const std::vector<bool> slides = read_layer_types(config, model.blocks, "sliding_attention",
                                                    [&](int block) { return block >= first; });
  if (std::ranges::count(slides, true) == 0) {
    config.erase("layer_types");
    if (listed) config.set("use_sliding_window", false);
    return model.assemble();
  }
  const int64_t window = config.size_or_none("sliding_window", 4096, INT32_MAX);
  if (listed && (!enabled || window == 0)) {
    config.refuse("layer_types", R"("sliding_attention" needs use_sliding_window = true and a )"
                                 "sliding_window; set those too");
  }
  if (window == 0) config.erase("layer_types");
  return model.assemble([&](int index, BlockSpec& block) {
    attention_of(block).window = slides[index] ? window : 0;
  });
}

Family qwen2_family() {
  return {"qwen2", "Qwen2ForCausalLM", {"q_proj", "v_proj"}, {}, {}, read_qwen2};
}

}  // namespace actorpp
