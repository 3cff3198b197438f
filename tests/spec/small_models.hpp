#pragma once

#include <string>
#include <string_view>

#include "actorpp/topology.hpp"
#include "spec/model_spec.hpp"

namespace actorpp::testing {

// Bodies of [model.config], which a test may add lines to.
inline const std::string small_llama = R"(model_type = "llama"
vocab_size = 40
hidden_size = 16
intermediate_size = 24
num_hidden_layers = 2
num_attention_heads = 4
num_key_value_heads = 2
)";
inline const std::string small_qwen2 =
    "model_type = \"qwen2\"" + small_llama.substr(small_llama.find('\n'));
inline const std::string small_qwen3 =
    "model_type = \"qwen3\"" + small_llama.substr(small_llama.find('\n')) + "head_dim = 6\n";
inline std::string small_model(const std::string& type, const std::string& keys) {
  return "model_type = '" + type + "'" + small_llama.substr(small_llama.find('\n')) + keys;
}
inline const std::string small_gemma3 = small_model("gemma3_text", R"(head_dim = 4
sliding_window = 3
sliding_window_pattern = 2
final_logit_softcapping = 2.0
pad_token_id = 39
)");
inline const std::string small_gpt_oss = small_model("gpt_oss", R"(head_dim = 4
sliding_window = 3
num_local_experts = 4
num_experts_per_tok = 2
swiglu_limit = 1.0
)");
inline const std::string small_deepseek = R"(model_type = "deepseek_v3"
vocab_size = 40
hidden_size = 16
intermediate_size = 24
num_hidden_layers = 2
num_attention_heads = 4
num_key_value_heads = 4
q_lora_rank = 12
kv_lora_rank = 8
qk_nope_head_dim = 4
qk_rope_head_dim = 4
v_head_dim = 6
first_k_dense_replace = 1
n_routed_experts = 8
n_group = 2
topk_group = 1
num_experts_per_tok = 2
moe_intermediate_size = 12
)";
inline const std::string small_qwen3_5_moe = R"(model_type = "qwen3_5_moe_text"
vocab_size = 40
hidden_size = 16
num_hidden_layers = 2
num_attention_heads = 4
num_key_value_heads = 2
head_dim = 8
full_attention_interval = 2
linear_num_key_heads = 2
linear_num_value_heads = 4
linear_key_head_dim = 4
linear_value_head_dim = 6
num_experts = 4
num_experts_per_tok = 2
moe_intermediate_size = 12
shared_expert_intermediate_size = 8
rms_norm_eps = 0.001
)";
inline const std::string small_gpt2 = R"(model_type = "gpt2"
vocab_size = 40
n_embd = 16
n_layer = 2
n_head = 4
n_positions = 32
)";
inline const std::string small_t5 = R"(model_type = "t5"
vocab_size = 40
d_model = 16
d_kv = 6
d_ff = 24
num_heads = 2
num_layers = 2
relative_attention_num_buckets = 8
relative_attention_max_distance = 12
)";

/// The config's first line is line 5 of "t.toml".
inline Topology topology_with(std::string_view config, int seq_len = 16) {
  return Topology::parse("[data]\ntrain = \"random\"\nseq_len = " + std::to_string(seq_len) +
                             "\n[model.config]\n" + std::string(config),
                         "t.toml");
}

inline ModelSpec describe(std::string_view config, int seq_len = 16) {
  return describe_model(topology_with(config, seq_len), {});
}

}  // namespace actorpp::testing
