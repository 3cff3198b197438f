"""A model made from [model.config] alone starts, and is exported, as transformers would have it."""

import math

import pytest

from samples import SEQ_LEN, VOCAB_SIZE, ragged_samples

DECODER = {
    "hidden_size": 48,
    "intermediate_size": 56,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.2,
}
GPT2 = {"model_type": "gpt2", "n_embd": 48, "n_layer": 3, "n_head": 4, "initializer_range": 0.2}
GPT2 |= {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
T5 = {"model_type": "t5", "d_model": 48, "d_kv": 8, "d_ff": 96, "num_heads": 4, "num_layers": 2}
T5 |= {"dropout_rate": 0.0}

CONFIGS = {
    "llama": DECODER | {"model_type": "llama", "hidden_act": "gelu", "mlp_bias": True},
    "llama-pad": DECODER | {"model_type": "llama", "head_dim": 10, "pad_token_id": -1},
    "qwen2": DECODER | {"model_type": "qwen2", "rope_theta": 50.0},
    "qwen3": DECODER | {"model_type": "qwen3", "attention_bias": True},
    "gpt2-by-depth": GPT2 | {"scale_attn_by_inverse_layer_idx": True, "n_inner": 40},
    "gpt2-unscaled": GPT2 | {"scale_attn_weights": False, "tie_word_embeddings": False},
    "t5": T5 | {"initializer_factor": 0.5, "scale_decoder_outputs": False},
    "t5-v1.1": T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
    "t5-gated-silu": T5 | {"feed_forward_proj": "gated-silu", "num_decoder_layers": 1},
}
# With few keys, so that the others have each family's defaults on both sides.
SMALL = DECODER | {"num_key_value_heads": 2}
ROUTED = SMALL | {"num_experts_per_tok": 2, "moe_intermediate_size": 8}
LINEAR = {"num_hidden_layers": 4, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
CONFIGS |= {
    family: SMALL | {"model_type": family}
    for family in ["mistral", "gemma3_text", "phi3", "mixtral"]
}
CONFIGS |= {
    "gpt_oss": SMALL | {"model_type": "gpt_oss", "num_local_experts": 8},
    "qwen3_moe": ROUTED | {"model_type": "qwen3_moe"},
    "glm4_moe": ROUTED | {"model_type": "glm4_moe"},
    "deepseek_v3": ROUTED
    | {"model_type": "deepseek_v3", "num_key_value_heads": 4, "first_k_dense_replace": 1},
    "qwen3_5_text": SMALL | LINEAR | {"model_type": "qwen3_5_text"},
    "qwen3_5_moe_text": ROUTED | LINEAR | {"model_type": "qwen3_5_moe_text", "num_experts": 8},
}
TIED = ("gpt2", "t5", "gemma3_text")
DRAWN_VECTORS = ("sinks", "router.bias", "A_log")


@pytest.mark.parametrize("name", CONFIGS)
def test_export_of_a_new_model(oracle, workspace, name):
    config = CONFIGS[name] | {"vocab_size": VOCAB_SIZE}
    samples = ragged_samples(config["model_type"] == "t5")
    run = workspace.train(
        {f"model.config.{key}": value for key, value in config.items()}
        | {
            "data.train": workspace.write_jsonl("train.jsonl", samples).name,
            "data.seq_len": SEQ_LEN,
            "train.steps": 1,
            "train.batch_size": len(samples),
            "optimizer.lr": 0,
        }
    )
    exported = oracle.load(name, run.model)
    assert run.losses == pytest.approx([oracle.evaluate(exported, samples)["loss"]], rel=1e-5)
    tied = exported.get_output_embeddings().weight is exported.get_input_embeddings().weight
    assert tied == config.get("tie_word_embeddings", config["model_type"] in TIED)

    theirs = type(exported)(exported.config).state_dict()
    for key, ours in exported.state_dict().items():
        if key.endswith(DRAWN_VECTORS):
            assert ours.unique().numel() == ours.numel() and ours.abs().max() < 5, key
            continue
        if ours.dim() == 1:
            assert ours.equal(theirs[key]), key
            continue
        # Six standard errors of the ratio of two deviations, each from this many numbers.
        spread = 6 / math.sqrt(ours.numel())
        assert float(ours.std()) == pytest.approx(float(theirs[key].std()), rel=spread), key
        assert ours.any(1).equal(theirs[key].any(1)), key
