"""Adapters train as PEFT's do, load in PEFT, and merge."""

import json

import pytest

from layouts import layout

LORA = {"model.lora.rank": 3, "model.lora.alpha": 5}
LLAMA_LINEARS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
T5_LINEARS = ["q", "k", "v", "o", "wi_0", "wi_1", "wo"]


def lora(targets):
    return LORA | {"model.lora.targets": targets}


@pytest.mark.parametrize(
    ("model", "defaults"),
    [("llama-tied", ["q_proj", "v_proj"]), ("gpt2", ["c_attn"]), ("t5", ["q", "v"])],
)
def test_default_targets(oracle, workspace, model, defaults):
    run = oracle.check(workspace, model, LORA | layout(2, chunks=3), ranks=2)
    config = json.loads((run.model / "adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"], sorted(config["target_modules"])) == (3, 5, defaults)
    assert not (run.model / "model.safetensors").exists()


@pytest.mark.parametrize(
    ("model", "targets"),
    [
        ("qwen2", LLAMA_LINEARS),
        ("llama-biases", ["k_proj", "up_proj"]),
        ("gpt2", ["c_attn", "c_proj", "c_fc"]),
        ("t5-flan", T5_LINEARS),
    ],
)
def test_any_linear_under_a_split_backward(oracle, workspace, model, targets):
    settings = lora(targets) | layout(2, 2, schedule="zbv", chunks=2, recompute=True)
    oracle.check(workspace, model, settings, ranks=2)


@pytest.mark.parametrize("model", ["llama-tied", "t5"])
@pytest.mark.parametrize("schedule", ["1f1b", "zb-h1"])
def test_stages_with_nothing_to_train(oracle, workspace, model, schedule):
    settings = LORA | layout(4, 2, layers=[0, 2, 2, 0], schedule=schedule, chunks=2)
    oracle.check(workspace, model, settings, ranks=4)


def test_only_the_head_has_an_adapter(oracle, workspace):
    oracle.check(workspace, "qwen2", lora(["lm_head"]) | layout(3), ranks=3)


@pytest.mark.parametrize("model", ["llama-tied", "gpt2", "t5"])
def test_export_merges_the_adapter(oracle, workspace, model):
    run = workspace.train(oracle.settings(workspace, model, LORA | {"checkpoint.every": 100}))
    workspace.actorpp("export", run.dir / "checkpoints/step-3", "merged", "--merge-lora")
    merged = oracle.weights(model, workspace.folder / "merged")
    expected = oracle.load(model, run.model).merge_and_unload().state_dict()
    source = oracle.weights(model)
    assert any(not merged[name].equal(source[name]) for name in source)
    assert [name for name in source if (merged[name] - expected[name]).abs().max() > 1e-7] == []
