"""fp8 with a scale for each block, through the real program."""

import pytest

from layouts import layout
from program import TINY
from rounding import check_within_rounding
from test_cuda_graphs import BLOCKS, CHUNKS, RUN, compare
from test_gpu import LORA
from test_precision import BLOCKWISE, CURRENT
from tiny_models import FP8_LLAMA, RECIPES, Recipe, edit_weights

E4M3 = {"fp8.format": "e4m3"}
# The model, the ranks and the settings. Two tensor workers' shards have 24 of the Llama's columns.
LAYOUTS = {
    "stages": ("t5-fp8", None, layout(2, schedule="zb-h1", chunks=2, recompute=True) | E4M3),
    "tensor": ("qwen2-fp8", None, layout(tensor=2, sequence_mode="split_gather", chunks=1)),
    "zero": ("gpt2-fp8", 2, layout(1, 2, zero=3, chunks=1) | LORA),
}


@pytest.mark.parametrize("device", ["cpu", "gpu"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_every_update_is_the_oracles_within_rounding(oracle, workspace, name, device):
    model, ranks, settings = LAYOUTS[name]
    if device == "gpu":
        workspace.use_gpus(2)
    run = check_within_rounding(oracle, workspace, model, settings | BLOCKWISE, ranks=ranks)
    assert "fused kernel" not in run.outcome.output


def with_outliers(folder):
    """The same function, in which the first block of each MLP's channels is 2^20 times as large."""

    def edit(weights):
        for name, weight in weights.items():
            if "up_proj" in name:
                weight[:128] *= 2**20
            elif "down_proj" in name:
                weight[:, :128] /= 2**20
        return weights

    edit_weights(folder, edit)


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_outliers_harm_only_their_blocks(oracle, workspace, monkeypatch, device):
    config = FP8_LLAMA | {"hidden_size": 160, "intermediate_size": 256, "num_hidden_layers": 2}
    monkeypatch.setitem(RECIPES, "llama-outliers", Recipe(config, after_saving=with_outliers))
    settings = layout(chunks=1) | E4M3 | {"train.steps": 1, "train.batch_size": 16}
    if device == "gpu":
        workspace.use_gpus(1)
    else:
        with pytest.raises(AssertionError, match="no update at all would pass"):
            check_within_rounding(oracle, workspace, "llama-outliers", settings | CURRENT, name="a")
    run = check_within_rounding(oracle, workspace, "llama-outliers", settings | BLOCKWISE)
    assert run.steps[0]["input_tokens"] > 128


def test_replaying_graphs_changes_nothing(workspace):
    workspace.use_gpus(1)
    compare(workspace, RUN | BLOCKWISE | {"data.seq_len": 13}, 3 * BLOCKS * 2 * CHUNKS)


def test_libtorchs_operators_stand_in_for_a_wrong_cast(oracle, workspace, monkeypatch):
    workspace.emulate(1)
    monkeypatch.setenv("EMULATED_BROKEN_KERNEL", "CastBlocksToFp8_BFloat16")
    run = check_within_rounding(oracle, workspace, "gpt2-fp8", layout(chunks=1) | BLOCKWISE)
    assert run.outcome.output.count("the fused kernel for blockwise fp8 does not give") == 1


@pytest.mark.parametrize("capability", [89, 100])
def test_a_gpu_without_block_scales_is_refused(workspace, capability):
    workspace.emulate(1, "--capability", capability)
    error = workspace.train(TINY | BLOCKWISE, status=2).outcome.stderr
    assert "fp8.recipe" in error
    assert f'cuda:0 has {capability / 10}; use "current"' in error
