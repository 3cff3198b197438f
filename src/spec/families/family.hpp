#pragma once

#include <cmath>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "spec/architecture.hpp"
#include "spec/config.hpp"

namespace actorpp {

/// A model_type. Its defaults are transformers' and PEFT's.
struct Family {
  std::string model_type;
  std::string model_class;
  std::vector<std::string> lora_targets;
  std::optional<int64_t> bos_token;
  std::optional<int64_t> eos_token;
  /// `separate_head` is describe_model's. Keys are read outside nested braced initializers, whose
  /// members g++ 12 destroys wrongly when a refusal is thrown from within.
  Architecture (*read)(Config& config, std::optional<bool> separate_head) = nullptr;
};

Family llama_family();
Family qwen2_family();
Family qwen3_family();
Family mistral_family();
Family phi3_family();
Family gemma3_family();
Family qwen3_5_family();
Family mixtral_family();
Family qwen3_moe_family();
Family qwen3_5_moe_family();
Family gpt_oss_family();
Family deepseek_v3_family();
Family glm4_moe_family();
Family gpt2_family();
Family t5_family();

inline double inverse_root(int64_t count) { return 1 / std::sqrt(static_cast<double>(count)); }

/// The linear that gives the logits for `embedding`'s vocabulary.
LinearSpec lm_head(const EmbeddingSpec& embedding);

/// The one that the config names, or none if transformers' own layers are to run. Throws
/// InputError, as do the readers below.
std::optional<Family> find_family(Config& config, Topology::Backend backend);

/// transformers' activation `name`, which `key` gave.
Nonlinearity read_nonlinearity(const Config& config, const std::string& key,
                               const std::string& name);

/// Refuses a `total` that `parts` does not divide.
void require_multiple(const Config& config, const std::string& total_key, int64_t total,
                      const std::string& parts_key, int64_t parts);

/// tie_word_embeddings, unless the stored head differs from the embedding.
bool read_tied_head(Config& config, bool fallback, std::optional<bool> separate_head);

/// By block, whether layer_types gives it `other` in place of "full_attention". Without that key
/// `is_other` decides. The list is cut or repeated to fit a depth that the topology has changed.
std::vector<bool> read_layer_types(Config& config, int blocks, const std::string& other,
                                   const std::function<bool(int block)>& is_other);

}  // namespace actorpp
