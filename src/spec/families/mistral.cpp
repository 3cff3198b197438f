#include "spec/families/llama.hpp"

namespace actorpp {
namespace {

Architecture read_mistral(Config& config, std::optional<bool> separate_head) {
  config.set_default("num_key_value_heads", 8);
  LlamaModules model = read_llama_modules(
      config, {.vocabulary = 32000, .intermediate = 14336, .max_positions = 131072}, separate_head);
  if (config.has("layer_types")) {
    config.refuse("layer_types", "mistral has one sliding_window for all layers; remove this key");
  }
  model.attention.window = config.size_or_none("sliding_window", 4096, INT32_MAX);
  return model.assemble();
}

}  // namespace

Family mistral_family() {
  return {"mistral", "MistralForCausalLM", {"q_proj", "v_proj"}, 1, 2, read_mistral};
}

}  // namespace actorpp
