#pragma once

#include "spec/families/family.hpp"
#include "spec/families/rotary.hpp"

namespace actorpp {

/// What a family that is built like Llama assumes for absent keys.
struct LlamaDefaults {
  int64_t vocabulary = 0;
  int64_t intermediate = 0;
  int64_t max_positions = 0;
  std::optional<int64_t> head_width;  // otherwise hidden_size / num_attention_heads
  RotaryDefaults rotary;
  std::string activation_key = "hidden_act";
};

/// Llama's modules, without biases, for a family to adjust and then assemble.
struct LlamaModules {
  EmbeddingSpec embedding;
  NormSpec norm;  // unnamed
  AttentionSpec attention;
  MlpSpec mlp;
  int blocks = 0;

  /// `adjust` may change each block, whose two sublayers start as `attention` and `mlp`.
  Architecture assemble(const std::function<void(int index, BlockSpec&)>& adjust = {}) const;
  /// Qwen3's norms on each query and key head.
  void add_head_norms();
};

LlamaModules read_llama_modules(Config& config, const LlamaDefaults& defaults,
                                std::optional<bool> separate_head);

/// The same with Qwen's defaults.
LlamaModules read_qwen_modules(Config& config, std::optional<int64_t> head_width,
                               std::optional<bool> separate_head);
/// Assembles them with the sliding windows that Qwen's keys give to some blocks.
Architecture assemble_qwen(Config& config, const LlamaModules& model);
/// Qwen3.5's model, with experts for MLPs if `read_moe` is not null.
Architecture read_qwen3_5_model(Config& config, std::optional<bool> separate_head,
                                MoeSpec (*read_moe)(Config&, const LlamaModules&));

/// Llama's MLP under the name `module`, with a SiLU.
MlpSpec gated_mlp(const std::string& module, const EmbeddingSpec& embedding, int64_t inner);
inline AttentionSpec& attention_of(BlockSpec& block) {
  return std::get<AttentionSpec>(block.sublayers.front().branch);
}

}  // namespace actorpp
