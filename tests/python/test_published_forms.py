"""Checkpoints as the hub has them: fused or not, quantized, or within a multimodal model."""

import itertools
import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from layouts import layout
from samples import VOCAB_SIZE
from tiny_models import RECIPES, edit_config, edit_weights, load_model

STILL = {"train.steps": 1, "optimizer.lr": 0}
# Reads then start and end within blocks of scales.
SPLIT = layout(1, 6, expert=2, tensor=2, zero=3)


def copy_of(oracle, workspace, model):
    return shutil.copytree(oracle.folder(model), workspace.folder / "source")


def imported(oracle, workspace, model, folder, where=SPLIT, status=0):
    settings = oracle.settings(workspace, model, STILL | where | {"model.source": folder})
    return workspace.train(settings, status=status)


def assert_equal(found, expected):
    assert found.keys() == expected.keys()
    assert [name for name in expected if not found[name].equal(expected[name])] == []


def test_fused_experts_load_and_are_exported_one_by_one(oracle, workspace):
    folder = copy_of(oracle, workspace, "qwen3-moe")
    published = load_file(folder / "model.safetensors")
    assert "model.layers.0.mlp.experts.11.up_proj.weight" in published
    edit_weights(folder, lambda _: oracle.weights("qwen3-moe"))
    run = imported(oracle, workspace, "qwen3-moe", folder)
    assert_equal(load_file(run.model / "model.safetensors"), published)


def quantize_in_blocks(folder, rows, columns):
    """Returns what the stored weights then stand for."""
    exact = {}

    def edit(weights):
        for name, weight in dict(weights).items():
            exact[name] = weight
            if "proj" not in name:
                continue
            scales = torch.rand(-(-weight.shape[0] // rows), -(-weight.shape[1] // columns)) + 0.5
            values = weight.to(torch.float8_e4m3fn)
            exact[name] = values.float()
            for i, j in itertools.product(*map(range, scales.shape)):
                block = exact[name][i * rows : (i + 1) * rows, j * columns : (j + 1) * columns]
                block *= scales[i, j]
            weights |= {name: values, f"{name}_scale_inv": scales}
        return weights

    edit_weights(folder, edit)
    method = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [rows, columns]}
    edit_config(folder, lambda config: config.update(quantization_config=method))
    return exact


def test_block_scaled_fp8(oracle, workspace):
    folder = copy_of(oracle, workspace, "deepseek")
    exact = quantize_in_blocks(folder, 8, 16)
    run = imported(oracle, workspace, "deepseek", folder)
    assert_equal(load_file(run.model / "model.safetensors"), exact)
    assert "warning" not in run.outcome.stderr
    assert not hasattr(load_model(run.model).config, "quantization_config")


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        ({"model.layers.1.mlp.experts.3.up_proj.weight_scale_inv": None}, "the weights lack"),
        ({"model.layers.1.mlp.experts.3.up_proj.weight_scale_inv": torch.ones(2, 2)}, "[2, 3]"),
        (
            {"model.layers.1.mlp.experts.3.up_proj.weight": None},
            "lack model.layers.1.mlp.experts.3",
        ),
    ],
)
def test_a_damaged_expert_is_named(oracle, workspace, damage, words):
    folder = copy_of(oracle, workspace, "deepseek")
    quantize_in_blocks(folder, 8, 16)
    edit_weights(
        folder, lambda weights: {n: w for n, w in (weights | damage).items() if w is not None}
    )
    assert words in imported(oracle, workspace, "deepseek", folder, status=2).outcome.stderr


def test_mxfp4(oracle, workspace):
    folder = copy_of(oracle, workspace, "gpt-oss-fp8")
    exact = oracle.weights("gpt-oss-fp8")

    def edit(weights):
        for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
            experts, inputs, outputs = weights.pop(name).shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(119, 124, blocks.shape[:-1], dtype=torch.uint8)
            exact[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
            weights |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        return weights

    edit_weights(folder, edit)
    edit_config(folder, lambda config: config.update(quantization_config={"quant_method": "mxfp4"}))
    run = imported(oracle, workspace, "gpt-oss-fp8", folder)
    assert_equal(oracle.weights("gpt-oss-fp8", run.model), exact)


SIGLIP = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
SIGLIP |= {"num_attention_heads": 1, "image_size": 8, "patch_size": 4}
QWEN_VISION = {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 1}
QWEN_VISION |= {"out_hidden_size": 36, "num_position_embeddings": 4}


@pytest.mark.parametrize(
    ("model", "whole", "vision", "tower"),
    [
        ("gemma3", "gemma3", SIGLIP, "vision_tower"),
        ("qwen3.5", "qwen3_5", QWEN_VISION, "visual"),
        ("qwen3.5-moe", "qwen3_5_moe", QWEN_VISION, "visual"),
    ],
)
def test_the_language_model_of_a_multimodal_one(oracle, workspace, model, whole, vision, tower):
    text = json.loads(json.dumps(RECIPES[model].config | {"vocab_size": VOCAB_SIZE}))
    # Such a model's own forward leaves this out, where its language model's applies it.
    text.pop("final_logit_softcapping", None)
    config = transformers.AutoConfig.for_model(whole, text_config=text, vision_config=vision)
    source = transformers.AutoModelForImageTextToText.from_config(
        config, experts_implementation="eager"
    )
    source.save_pretrained(workspace.folder / "source")
    run = imported(oracle, workspace, model, workspace.folder / "source", layout(2))
    assert run.outcome.stderr.count(f"left out: {tower} (") == 1
    assert "warning" not in run.outcome.stderr
    ids = torch.arange(3, 19)[None]
    torch.testing.assert_close(load_model(run.model)(ids).logits, source.eval()(ids).logits)
