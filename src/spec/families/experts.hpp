#pragma once

#include "spec/families/llama.hpp"

namespace actorpp {

/// A router with a softmax, and experts that are stored one by one under Qwen's names. The three
/// keys that it reads are `count_key`, `inner_key` and num_experts_per_tok.
struct ExpertKeys {
  std::string count_key;
  int64_t count = 0;  // the defaults
  int64_t top_k = 0;
  std::string inner_key;
  int64_t inner = 0;
};
MoeSpec read_experts(Config& config, const LlamaModules& model, const ExpertKeys& keys);

/// With DeepSeek-V3's router and shared experts. The family has set the defaults of their keys.
MoeSpec read_deepseek_experts(Config& config, const LlamaModules& model);
/// How many of that model's first blocks are dense.
int64_t read_dense_blocks(Config& config);

}  // namespace actorpp
