"""Tiny random models, saved by transformers in the forms that real folders take."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers
from safetensors.torch import load_file, save_file

from samples import PAD_TOKEN, POISON_TOKEN, VOCAB_SIZE

# Widths that leave a tail in every vector loop.
LLAMA = {
    "model_type": "llama",
    "hidden_size": 36,
    "intermediate_size": 43,
    "num_hidden_layers": 4,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "tie_word_embeddings": False,
}
QWEN2 = LLAMA | {"model_type": "qwen2"}
NINE_HEADS = QWEN2 | {"num_attention_heads": 9, "num_key_value_heads": 3, "num_hidden_layers": 2}
# Its heads do not divide its width.
QWEN3 = LLAMA | {"model_type": "qwen3", "hidden_size": 34, "head_dim": 10}
LATE_PAD_TOKEN = 200  # not in the first tensor worker's shard
GPT2 = {"model_type": "gpt2", "n_embd": 36, "n_layer": 4, "n_head": 3, "n_positions": 320}
GPT2 |= {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
GPT2 |= {"bos_token_id": 2, "eos_token_id": 2}
T5 = {"model_type": "t5", "d_model": 36, "d_kv": 5, "d_ff": 43, "num_heads": 3, "num_layers": 2}
T5 |= {"dropout_rate": 0.0, "decoder_start_token_id": 0}
# Short enough that a sample reaches the logarithmic buckets, and the last one.
T5 |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 12}
GATED_T5 = T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}

# At a head size of 16, some frequencies are kept, some blended and some scaled.
LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 4.0}
LLAMA3_ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3_ROPE |= {"original_max_position_embeddings": 32}
LLAMA3 = LLAMA | {"head_dim": 16, "rope_parameters": LLAMA3_ROPE}
LINEAR_ROPE = {"rope_type": "linear", "rope_theta": 500.0, "factor": 3.0}
# Widths that fp8 can take.
FP8_LLAMA = LLAMA | {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
FP8_T5 = GATED_T5 | {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_heads": 2}

DENSE = LLAMA | {"head_dim": 8, "pad_token_id": None, "bos_token_id": 1, "eos_token_id": 2}
WINDOW = {"sliding_window": 5}
# Its ramp lies within the few frequencies of these heads.
YARN = {"rope_type": "yarn", "rope_theta": 20.0, "factor": 4.0, "beta_fast": 4.0, "beta_slow": 0.5}
YARN |= {"original_max_position_embeddings": 32}
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 100.0, "partial_rotary_factor": 0.7}
LONG_ROPE |= {"short_factor": [1.0, 1.5], "long_factor": [2.0, 5.0]}
MISTRAL = DENSE | WINDOW | {"model_type": "mistral"}
SLIDING_QWEN3 = QWEN3 | WINDOW | {"use_sliding_window": True, "max_window_layers": 2}
GEMMA3_ROPE = {"full_attention": LINEAR_ROPE, "sliding_attention": {"rope_theta": 30.0}}
GEMMA3 = DENSE | WINDOW | {"model_type": "gemma3_text", "sliding_window_pattern": 2}
GEMMA3 |= {"rope_parameters": GEMMA3_ROPE, "query_pre_attn_scalar": 12}
GEMMA3 |= {"final_logit_softcapping": 2.0, "tie_word_embeddings": True, "pad_token_id": PAD_TOKEN}
# Samples and generated texts are on both sides of its original length.
PHI3 = LLAMA | {"model_type": "phi3", "pad_token_id": None, "eos_token_id": 2}
PHI3 |= {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 14}
EXPERTS = DENSE | {"num_experts_per_tok": 2, "num_hidden_layers": 3}
MIXTRAL = EXPERTS | {"model_type": "mixtral", "num_local_experts": 4, "intermediate_size": 19}
QWEN3_MOE = EXPERTS | {"model_type": "qwen3_moe", "num_experts": 12, "moe_intermediate_size": 11}
QWEN3_MOE |= {"mlp_only_layers": [1], "rope_parameters": YARN}
GPT_OSS = MIXTRAL | WINDOW | {"model_type": "gpt_oss", "swiglu_limit": 1.0}
GPT_OSS |= {"rope_parameters": YARN | {"truncate": False}}
GROUPED = {"n_routed_experts": 12, "n_group": 3, "topk_group": 2, "num_experts_per_tok": 3}
GROUPED |= {"moe_intermediate_size": 11, "first_k_dense_replace": 1, "routed_scaling_factor": 1.5}
DEEPSEEK = EXPERTS | GROUPED | {"model_type": "deepseek_v3", "num_key_value_heads": 6}
DEEPSEEK |= {"q_lora_rank": 14, "kv_lora_rank": 10, "n_shared_experts": 2}
DEEPSEEK |= {"qk_nope_head_dim": 6, "qk_rope_head_dim": 4, "v_head_dim": 7, "head_dim": 4}
DEEPSEEK |= {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}}
PLAIN_DEEPSEEK = DEEPSEEK | {"q_lora_rank": None, "rope_interleave": False, "v_head_dim": 13}
PLAIN_DEEPSEEK |= {"attention_bias": True, "norm_topk_prob": False, "first_k_dense_replace": 0}
GLM4_MOE = EXPERTS | GROUPED | {"model_type": "glm4_moe", "use_qk_norm": True}
GLM4_MOE |= {"attention_bias": True}
LINEAR = {"linear_num_key_heads": 3, "linear_num_value_heads": 6, "full_attention_interval": 2}
LINEAR |= {"linear_key_head_dim": 5, "linear_value_head_dim": 7, "partial_rotary_factor": 0.5}
# A head's first output is a multiple of one q.k. Where that is near 0, the usual epsilon makes its
# norm so steep that transformers' own fp32 and float64 disagree by more than the tolerance.
LINEAR |= {"rms_norm_eps": 1e-3}
QWEN3_5 = DENSE | LINEAR | {"model_type": "qwen3_5_text"}
QWEN3_5_MOE = EXPERTS | LINEAR | {"model_type": "qwen3_5_moe_text", "num_experts": 4}
QWEN3_5_MOE |= {"moe_intermediate_size": 11, "shared_expert_intermediate_size": 13}
# Widths that fp8 and CUTLASS can take. Every expert is chosen, as rounding would change a choice.
EVEN = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "head_dim": 16}
EVEN_EXPERTS = EVEN | {"moe_intermediate_size": 16, "num_experts_per_tok": 4}
EVEN_GROUPS = EVEN_EXPERTS | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1}
EVEN_LATENTS = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_nope_head_dim": 8, "v_head_dim": 8}
EVEN_LATENTS |= {"qk_rope_head_dim": 16, "num_key_value_heads": 4}
# A vector with a value for each head must be long enough to have a typical error.
EVEN_LINEAR = {"linear_num_key_heads": 4, "linear_num_value_heads": 16}
EVEN_LINEAR |= {"linear_key_head_dim": 8, "linear_value_head_dim": 16, "rms_norm_eps": 0.03}


def edit_config(folder, edit):
    config = json.loads((folder / "config.json").read_text())
    edit(config)
    (folder / "config.json").write_text(json.dumps(config))


def edit_weights(folder, edit):
    weights = edit(load_file(folder / "model.safetensors"))
    copies = {name: weight.clone() for name, weight in weights.items()}
    save_file(copies, folder / "model.safetensors", {"format": "pt"})


def as_transformers_4(folder):
    def edit(config):
        config["torch_dtype"] = config.pop("dtype")
        config["transformers_version"] = "4.44.0"
        if rope := config.pop("rope_parameters", None):
            config |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope}
        if "scale_decoder_outputs" in config:
            config["tie_word_embeddings"] = config.pop("scale_decoder_outputs")

    edit_config(folder, edit)


def with_own_head(folder):
    head = torch.randn(VOCAB_SIZE, T5["d_model"]) * 0.15
    edit_weights(folder, lambda weights: weights | {"lm_head.weight": head})


def as_flan(folder):
    as_transformers_4(folder)
    with_own_head(folder)


def with_repeated_embeddings(folder):
    as_transformers_4(folder)
    names = ["encoder.embed_tokens.weight", "decoder.embed_tokens.weight", "lm_head.weight"]
    edit_weights(folder, lambda weights: weights | dict.fromkeys(names, weights["shared.weight"]))


def as_first_gpt2_release(folder):
    """No prefix on the names, and each block's causal mask stored."""
    mask = torch.ones(1, 1, GPT2["n_positions"], GPT2["n_positions"]).tril()
    masks = {f"h.{block}.attn.bias": mask for block in range(GPT2["n_layer"])}
    edit_weights(
        folder,
        lambda weights: {n.removeprefix("transformer."): w for n, w in weights.items()} | masks,
    )


def with_poisoned_row(folder):
    def edit(weights):
        weights["model.embed_tokens.weight"][POISON_TOKEN] = torch.inf
        return weights

    edit_weights(folder, edit)


def with_flat_head(folder):
    """Every logit is zero, so every token ties."""
    head = torch.zeros(VOCAB_SIZE, LLAMA["hidden_size"])
    edit_weights(folder, lambda weights: weights | {"lm_head.weight": head})


def with_gentle_attention(folder):
    """T5 leaves the scale of its scores to the queries' weights. Without it, rounding is chaos."""
    edit_weights(
        folder,
        lambda weights: {n: w / 8 if n.endswith(".q.weight") else w for n, w in weights.items()},
    )


@dataclass
class Recipe:
    config: dict
    dtype: torch.dtype = torch.float32
    max_shard_size: str = "1GB"
    after_saving: Callable = lambda folder: None


RECIPES = {
    "llama": Recipe(LLAMA | {"num_hidden_layers": 8}),
    "llama-tied": Recipe(LLAMA | {"tie_word_embeddings": True}),
    "llama-biases": Recipe(LLAMA | {"attention_bias": True, "mlp_bias": True}),
    "llama-full-heads": Recipe(LLAMA | {"num_key_value_heads": 6, "num_hidden_layers": 7}),
    "llama-pad": Recipe(LLAMA | {"pad_token_id": PAD_TOKEN}),
    "llama-pad-tied": Recipe(LLAMA | {"pad_token_id": PAD_TOKEN, "tie_word_embeddings": True}),
    "llama-rope-llama3": Recipe(LLAMA3),
    "llama-rope-linear": Recipe(LLAMA | {"rope_parameters": LINEAR_ROPE}),
    "llama-v4": Recipe(LLAMA3, after_saving=as_transformers_4),
    "llama-bf16-sharded": Recipe(LLAMA, torch.bfloat16, "20KB"),
    "llama-fp16": Recipe(LLAMA, torch.float16),
    "llama-wide": Recipe(LLAMA | {"hidden_size": 192, "intermediate_size": 500}),
    "llama-poisoned": Recipe(LLAMA, after_saving=with_poisoned_row),
    "llama-flat-head": Recipe(LLAMA, after_saving=with_flat_head),
    "qwen2": Recipe(QWEN2),
    "qwen2-nine-heads": Recipe(NINE_HEADS | {"pad_token_id": LATE_PAD_TOKEN}),
    "qwen2-pad-tied": Recipe(QWEN2 | {"pad_token_id": PAD_TOKEN, "tie_word_embeddings": True}),
    "qwen3": Recipe(QWEN3),
    "qwen3-biases-tied": Recipe(QWEN3 | {"attention_bias": True, "tie_word_embeddings": True}),
    "gpt2": Recipe(GPT2),
    "gpt2-first-release": Recipe(GPT2, after_saving=as_first_gpt2_release),
    "t5": Recipe(T5),
    "t5-v4": Recipe(T5, after_saving=with_repeated_embeddings),
    "t5-gated": Recipe(GATED_T5 | {"num_decoder_layers": 3}),
    "t5-own-head": Recipe(GATED_T5, after_saving=with_own_head),
    "t5-flan": Recipe(GATED_T5, after_saving=as_flan),
    "mistral": Recipe(MISTRAL),
    "qwen3-sliding": Recipe(SLIDING_QWEN3),
    "gemma3": Recipe(GEMMA3),
    "phi3": Recipe(PHI3),
    "mixtral": Recipe(MIXTRAL, max_shard_size="40KB"),
    "qwen3-moe": Recipe(QWEN3_MOE),
    "gpt-oss": Recipe(GPT_OSS),
    "deepseek": Recipe(DEEPSEEK),
    "deepseek-plain": Recipe(PLAIN_DEEPSEEK),
    "glm4-moe": Recipe(GLM4_MOE),
    "qwen3.5": Recipe(QWEN3_5),
    "qwen3.5-moe": Recipe(QWEN3_5_MOE),
    "gemma3-fp8": Recipe(GEMMA3 | EVEN),
    "gpt-oss-fp8": Recipe(GPT_OSS | EVEN | {"num_experts_per_tok": 4, "intermediate_size": 32}),
    "deepseek-fp8": Recipe(DEEPSEEK | EVEN_GROUPS | EVEN_LATENTS),
    "qwen3.5-moe-fp8": Recipe(
        QWEN3_5_MOE | EVEN_EXPERTS | EVEN_LINEAR | {"shared_expert_intermediate_size": 16}
    ),
    "llama-fp8": Recipe(FP8_LLAMA),
    "llama-fp8-poisoned": Recipe(FP8_LLAMA, after_saving=with_poisoned_row),
    "qwen2-fp8": Recipe(FP8_LLAMA | {"model_type": "qwen2", "tie_word_embeddings": True}),
    "qwen3-fp8": Recipe(FP8_LLAMA | {"model_type": "qwen3", "head_dim": 16}),
    "gpt2-fp8": Recipe(GPT2 | {"n_embd": 32, "n_head": 2}),
    "t5-fp8": Recipe(FP8_T5, after_saving=with_gentle_attention),
}
FP8_MODELS = ["llama-fp8", "qwen2-fp8", "qwen3-fp8", "gpt2-fp8", "t5-fp8"]
EXPERT_MODELS = ["mixtral", "qwen3-moe", "gpt-oss", "deepseek", "glm4-moe", "qwen3.5-moe"]
RECENT_MODELS = ["mistral", "gemma3", "phi3", "qwen3.5", *EXPERT_MODELS]
RECENT_FP8_MODELS = ["gemma3-fp8", "gpt-oss-fp8", "deepseek-fp8", "qwen3.5-moe-fp8"]


def count_experts(config):
    keys = ("num_experts", "num_local_experts", "n_routed_experts")
    return next((config[key] for key in keys if key in config), 0)


def model_class(config):
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    return transformers.AutoModelForCausalLM


def save_model(name, folder):
    recipe = RECIPES[name]
    settings = json.loads(json.dumps(recipe.config))  # transformers edits nested values in place
    config = transformers.AutoConfig.for_model(**settings, vocab_size=VOCAB_SIZE)
    torch.manual_seed(0)
    model = model_class(config).from_config(config)
    # The usual start has unit norms, zero biases and flat attention, which hide mistakes.
    biases = [each for each in model.named_buffers() if each[0].endswith("correction_bias")]
    for parameter_name, parameter in [*model.named_parameters(), *biases]:
        # Gemma's and Qwen3.5's norms add the 1 themselves.
        is_gain = parameter.dim() == 1 and parameter_name.endswith("weight") and parameter.any()
        spread = 0.9 / math.sqrt(config.hidden_size)
        torch.nn.init.normal_(parameter, mean=float(bool(is_gain)), std=spread)
    model.to(recipe.dtype).save_pretrained(folder, max_shard_size=recipe.max_shard_size)
    recipe.after_saving(folder)


def load_model(folder, **overrides):
    """In fp32, with every weight found."""
    config = transformers.AutoConfig.from_pretrained(folder, **overrides)
    # Its grouped products take neither odd widths nor float64.
    if count_experts(config.to_dict()):
        config._experts_implementation = "eager"
    model, report = model_class(config).from_pretrained(
        folder, config=config, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"] and not report["unexpected_keys"], report
    return model
