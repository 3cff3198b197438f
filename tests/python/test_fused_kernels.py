"""The fused kernels within whole runs: what they save, their checks, and their switch."""

import pytest

from layouts import layout
from program import TINY
from test_gpu import ADAMW

QUIET = {"checkpoint.every": 0, "output.export": False, "pipeline.stages": 1}
LLAMA = TINY | {"model.config.hidden_size": 128, "model.config.intermediate_size": 256}
GPT2 = {
    "model.config.model_type": "gpt2",
    "model.config.vocab_size": 256,
    "model.config.n_embd": 128,
    "model.config.n_head": 4,
    "data.train": "random",
}
BF16 = {"train.precision": "bf16"}
FP8 = {"train.precision": "fp8"}
# The settings, and the most launches of a block's forward and backward.
BLOCKS = {
    "bf16": (LLAMA | BF16 | {"data.seq_len": 100}, 32),
    "cudnn": (LLAMA | BF16 | {"data.seq_len": 128}, 32),
    "attention-dropout": (LLAMA | BF16 | {"model.config.attention_dropout": 0.1}, 36),
    "gpt2-with-all-its-dropout": (GPT2 | BF16 | {"data.seq_len": 100}, 36),
    "fp8-current": (LLAMA | FP8 | {"fp8.recipe": "current"}, 48),
    "fp8-delayed": (LLAMA | FP8 | {"fp8.recipe": "delayed"}, 48),
    "fp8-blockwise": (LLAMA | FP8 | {"fp8.recipe": "blockwise"}, 48),
}


def counted(workspace, settings, name):
    workspace.train(settings | QUIET, name=name, env={"ACTORPP_CUDA_GRAPHS": "0"})
    (counts,) = workspace.take_counts()
    return counts


@pytest.mark.parametrize("name", BLOCKS)
def test_launches_of_a_block_and_waits_of_a_step(workspace, name):
    workspace.emulate(1, "--no-values")
    settings, most = BLOCKS[name]
    layers = "model.config." + ("n_layer" if "gpt2" in name else "num_hidden_layers")

    def step(blocks, chunks):
        """What a third step adds."""
        sizes = {layers: blocks, "pipeline.chunks": chunks, "train.batch_size": 2 * chunks}
        before, after = (
            counted(workspace, settings | sizes | {"train.steps": n}, f"{blocks}-{chunks}-{n}")
            for n in (2, 3)
        )
        assert after["syncs"] - before["syncs"] == 1
        return after["launches"] - before["launches"]

    launches = (step(5, 2) - step(5, 1)) - (step(4, 2) - step(4, 1))
    assert 20 < launches <= most


def test_the_head_never_holds_all_logits(workspace):
    workspace.emulate(1, "--no-values")
    vocabulary, tokens = 128256, 16384
    sizes = {"model.config.vocab_size": vocabulary, "data.seq_len": tokens // 8}
    sizes |= {"pipeline.chunks": 1, "model.config.max_position_embeddings": tokens}
    logits_bytes = 2 * vocabulary * tokens
    assert counted(workspace, TINY | BF16 | sizes, "run")["peak_bytes"] < logits_bytes / 5


@pytest.mark.parametrize(
    ("kernel", "named"),
    [
        ("NormBackward_Float", "norms"),
        ("Rotate_Float", "rotary positions"),
        ("Softmax_Float", "the loss"),
        ("AdamW_BFloat16", "AdamW and the gradient norm"),
    ],
)
def test_a_wrong_kernel_is_named_once_and_replaced(oracle, workspace, monkeypatch, kernel, named):
    workspace.emulate(2)
    monkeypatch.setenv("EMULATED_BROKEN_KERNEL", kernel)
    output = oracle.check(workspace, "llama-tied", layout(2) | ADAMW, ranks=2).outcome.output
    assert output.count("fused kernel") == output.count(f"the fused kernel for {named} ") == 1


@pytest.mark.parametrize(
    "kernel",
    [
        *("NormForward", "AddRows", "Activate", "DropElements", "Reduce", "CastToFp8"),
        *("AttentionForward", "AttentionQueryBackward", "AttentionKeyBackward"),
    ],
)
def test_every_other_kernel_is_checked_too(workspace, kernel):
    workspace.emulate(1)
    broken = {"EMULATED_BROKEN_KERNEL": f"{kernel}_BFloat16"}
    run = workspace.train(TINY | QUIET | BF16 | {"train.steps": 1}, env=broken)
    assert "does not give LibTorch's result" in run.outcome.output


def test_flash_attention_stands_in_for_a_cudnn_that_fails(workspace):
    workspace.emulate(1)
    settings = TINY | QUIET | BF16 | {"data.seq_len": 128, "train.batch_size": 2}
    settings |= {"pipeline.chunks": 1}
    working = workspace.train(settings, name="working")
    broken = workspace.train(settings, env={"EMULATED_BROKEN_KERNEL": "cuDNN"})
    assert "cuDNN" not in working.outcome.output
    assert broken.outcome.output.count("cuDNN's attention fails on this GPU") == 1
    assert broken.losses == pytest.approx(working.losses, rel=1e-3)


@pytest.mark.parametrize("model", ["llama-tied", "t5-gated"])
def test_the_switch_turns_all_kernels_off(oracle, workspace, monkeypatch, model):
    workspace.use_gpus(1)
    monkeypatch.setenv("ACTORPP_FUSED_KERNELS", "0")
    output = oracle.check(workspace, model, layout(chunks=2) | ADAMW).outcome.output
    assert output.count("ACTORPP_FUSED_KERNELS is 0") == 1


def test_a_bad_switch_is_refused(workspace):
    workspace.use_gpus(1)
    run = workspace.train(TINY, env={"ACTORPP_FUSED_KERNELS": "off"}, status=2)
    assert run.outcome.output.count('ACTORPP_FUSED_KERNELS is "off"; set it to 0') == 1


def test_a_gpu_without_kernels_trains_and_says_so(oracle, workspace):
    workspace.emulate(1, "--capability", 75)
    output = oracle.check(workspace, "gpt2", layout(chunks=2)).outcome.output
    assert "no fused kernels for compute capability 7.5" in output
