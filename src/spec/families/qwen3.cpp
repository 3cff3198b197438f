#include "spec/families/llama.hpp"

namespace actorpp {
namespace {

Architecture read_qwen3(Config& config, std::optional<bool> separate_head) {
  LlamaModules model = read_qwen_modules(config, /*head_width=*/128, separate_head);
  AttentionSpec& attention = model.attention;
  attention.input.bias = attention.output.bias = config.flag("attention_bias", false);
  model.add_head_norms();
  return assemble_qwen(config, model);
}

}  // namespace

Family qwen3_family() {
  return {"qwen3", "Qwen3ForCausalLM", {"q_proj", "v_proj"}, {}, {}, read_qwen3};
}

}  // namespace actorpp
