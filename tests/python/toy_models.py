"""Any causal language model of transformers at toy size, and its training by torch.optim."""

import dataclasses
import math

import torch
import transformers

from samples import IGNORED, VOCAB_SIZE
from training import Training, weights_of

FAMILIES = list(transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)

# A config takes those of these keys that it has.
SIZES = {
    VOCAB_SIZE: "vocab_size decoder_vocab_size unpadded_vocab_size vocab_size_per_layer_input "
    "shape_vocab_size pronunciation_vocab_size encoder_hash_byte_group_vocab",
    128: "max_position_embeddings n_positions n_ctx max_seq_len max_target_positions "
    "context_length",
    48: "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim ffn_hidden_size dff dim_ff "
    "d_inner dense_intermediate_size first_dense_intermediate_size intermediate_size_mlp "
    "mlp_only_intermediate_size",
    32: "hidden_size n_embd d_model emb_dim embedding_dim embedding_size word_embed_proj_dim "
    "lru_width input_embedding_size output_embedding_size ple_embed_dim",
    16: "moe_intermediate_size expert_ffn_hidden_size shared_expert_intermediate_size "
    "shared_intermediate_size shared_experts_intermediate_size q_lora_rank kv_lora_rank "
    "moe_shared_expert_intermediate_size o_lora_rank router_hidden_size shape_embed_dim "
    "pronunciation_embed_dim index_head_dim indexer_head_dim prompt_mid_dim mamba_d_head "
    "mamba_head_dim",
    8: "head_dim global_head_dim d_head dim_head kv_channels qk_nope_head_dim qk_rope_head_dim "
    "v_head_dim linear_head_dim "
    "linear_key_head_dim linear_value_head_dim swa_head_dim state_size "
    "ssm_state_size mamba_d_state chunk_size mamba_chunk_size hidden_size_per_layer_input "
    "hc_lowrank laurel_rank adapter_rank loop_gate_rank time_step_rank mamba_dt_rank",
    5: "sliding_window sliding_window_size window_size attention_window_size attention_chunk_size",
    4: "num_hidden_layers n_layer n_layers num_layers decoder_layers num_blocks num_decoder_layers "
    "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads "
    "encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads num_experts "
    "num_local_experts n_routed_experts moe_num_experts linear_num_heads linear_num_value_heads "
    "swa_num_attention_heads mamba_n_heads mamba_num_heads rotary_dim num_kv_heads",
    2: "num_key_value_heads swa_num_key_value_heads linear_num_key_heads num_experts_per_tok "
    "moe_k moe_topk moe_top_k index_n_heads index_num_heads indexer_n_heads o_groups "
    "zero_expert_num eos_token_id forced_eos_token_id",
    1: "n_group n_groups topk_group first_k_dense_replace encoder_layers num_encoder_layers "
    "bos_token_id decoder_start_token_id cls_token_id sep_token_id",
    0: "pad_token_id num_kv_shared_layers",
}
SIZES = {key: size for size, keys in SIZES.items() for key in keys.split()}
LATENT_ATTENTION = {"num_key_value_heads": 4, "head_dim": None}
BOTH_WINDOWS = ["sliding_attention", "full_attention"]
ALTERNATING = {"attn_layer_period": 2, "attn_layer_offset": 1}
# What a family needs beyond those. None leaves a key to its default.
SPECIAL = {
    "bamba": {"attn_layer_indices": [1]},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "jamba": ALTERNATING,
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 100.0}}
    },
    "dbrx": {"attn_config": {"rope_theta": 100.0, "kv_n_heads": 2, "clip_qkv": 8.0}},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "dots1": {"n_shared_experts": 1},
    "gemma3n_text": {"num_kv_shared_layers": 2, "layer_types": BOTH_WINDOWS * 2},
    "gemma4_text": {"num_kv_shared_layers": 2, "layer_types": BOTH_WINDOWS * 2},
    "kolibri1_1": {"head_dim": 16},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8, "qk_head_dim": 16, "num_layers": 2},
    # As in tiny_models.LINEAR.
    "qwen3_next": {"rms_norm_eps": 1e-3},
    "qwen4_exp_text": {"indexer_kv_heads": 1, "indexer_budget": 64, "indexer_compress_ratio": 2},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 4},
    "xlm": {"causal": True},
    "xlnet": {"attn_type": "uni"},
    "youtu": {"pad_token_id": None},  # from_pretrained would zero its row
    "zamba": {"layers_block_type": ["mamba", "hybrid"] * 2},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
    "mamba2": {"num_heads": 8},
    "xmod": {"default_language": "en_XX"},
}


def toy_settings(kind):
    keys = {field.name: field.default for field in dataclasses.fields(kind)}
    settings = {key: size for key, size in SIZES.items() if key in keys}
    for key, default in keys.items():
        if ("drop" in key or "jitter" in key) and isinstance(default, float):
            settings[key] = 0.0
    if "is_decoder" in keys:
        settings["is_decoder"] = True
    if "qk_rope_head_dim" in keys:
        settings |= {key: value for key, value in LATENT_ATTENTION.items() if key in keys}
    for name, inner in kind.sub_configs.items():
        if not dataclasses.is_dataclass(inner) and (default := getattr(kind(), name)) is not None:
            inner = type(default)
        if dataclasses.is_dataclass(inner):
            settings[name] = toy_settings(inner) | {"model_type": inner.model_type or None}
            settings[name] = {key: each for key, each in settings[name].items() if each is not None}
    settings |= SPECIAL.get(kind.model_type, {})
    return {key: value for key, value in settings.items() if value is not None}


def save_toy(family, folder, **changes):
    kind = transformers.CONFIG_MAPPING[family]
    config = kind(**toy_settings(kind) | changes)
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    assert size < 50e6, f"{size} parameters are no toy"
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    # The usual start has unit norms, zero biases and flat attention, which hide mistakes.
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return folder


def load_toy(folder):
    """With the plainest implementations, and every weight found."""
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not report["missing_keys"] and not report["unexpected_keys"], report
    return model.train()


def summed_loss(model, sample):
    """Of the logits, since some families' own loss does not shift the labels."""
    ids = torch.tensor([sample["input_ids"]])
    targets = torch.tensor(sample.get("labels", sample["input_ids"])[1:])
    logits = model(input_ids=ids, use_cache=False).logits[0, :-1]
    loss = torch.nn.functional.cross_entropy(logits, targets, reduction="sum")
    return loss, int((targets != IGNORED).sum())


def train_unsplit(model, samples, settings):
    """SGD without clipping, on each sample alone."""
    rate, size = settings["optimizer.lr"], settings["train.batch_size"]
    optimizer = torch.optim.SGD(model.parameters(), rate)
    steps, with_gradient = [], set()
    for step in range(settings["train.steps"]):
        batch = [samples[(step * size + index) % len(samples)] for index in range(size)]
        losses, counts = zip(*(summed_loss(model, sample) for sample in batch), strict=True)
        loss = sum(losses) / sum(counts)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), math.inf)
        optimizer.step()
        named = model.named_parameters(remove_duplicate=False)
        with_gradient |= {name for name, each in named if each.grad is not None}
        model.zero_grad()
        figures = {"loss": loss.item(), "grad_norm": norm.item(), "tokens": sum(counts)}
        steps.append({"step": step + 1, "lr": rate} | figures)
    return Training(steps, weights_of(model), frozenset(with_gradient))
