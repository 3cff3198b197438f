"""The families with windows, latent or linear attention, and experts."""

import random

import pytest

from layouts import layout, on_ranks
from rounding import check_within_rounding
from samples import decoder_sample
from test_generate import generate, greedy
from tiny_models import RECENT_FP8_MODELS, RECENT_MODELS

ALL_LINEAR = {"model.lora.rank": 2, "model.lora.targets": ["all-linear"]}
VARIANTS = [*RECENT_MODELS, "qwen3-sliding", "deepseek-plain"]
# Between them they have every component.
COMPONENTS = ["gemma3", "gpt-oss", "deepseek", "qwen3.5-moe"]


@pytest.mark.parametrize("model", VARIANTS)
def test_trains_evaluates_and_generates(oracle, workspace, model):
    settings = layout(2, schedule="zb-h1", chunks=3, recompute=True)
    run = oracle.check(workspace, model, settings | {"data.eval": "train.jsonl"})
    trained = oracle.load(model, run.model)
    expected = oracle.evaluate(trained, oracle.samples(model))
    assert run.events("eval")[-1]["loss"] == pytest.approx(expected["loss"], rel=1e-5)
    assert generate(workspace, run)["token_ids"] == greedy(trained, use_cache=False)


@pytest.mark.parametrize("model", RECENT_MODELS)
def test_on_gpus(oracle, workspace, model):
    workspace.use_gpus(2)
    oracle.check(workspace, model, layout(tensor=2, sequence_mode="split_gather", chunks=1))


@pytest.mark.parametrize("model", COMPONENTS)
def test_generates_on_gpus(oracle, workspace, model):
    workspace.use_gpus(2)
    run = workspace.prepare(oracle.settings(workspace, model, layout(tensor=2)))
    assert generate(workspace, run)["token_ids"] == greedy(oracle.load(model))


@pytest.mark.parametrize("model", [*COMPONENTS, "phi3"])
@pytest.mark.parametrize(
    ("settings", "ranks"),
    [
        on_ranks(2, tensor=2, replicas=2, zero=3, offload="all"),
        on_ranks(None, tensor=2, sequence=4, sequence_mode=["ring", "all_to_all"], zero=2),
    ],
)
@pytest.mark.parametrize("lora", [{}, ALL_LINEAR], ids=["all", "lora"])
def test_every_axis(oracle, workspace, model, settings, ranks, lora):
    oracle.check(workspace, model, settings | lora, ranks=ranks)


@pytest.mark.parametrize("model", ["phi3", "deepseek", "glm4-moe"])
def test_ring_attention(oracle, workspace, model):
    oracle.check(workspace, model, layout(sequence=3, sequence_mode="ring_attn"))


def test_ring_attention_has_sinks_where_the_window_hides_nothing(oracle, workspace):
    wide = {"model.config.sliding_window": 16}
    runs = [
        workspace.train(oracle.settings(workspace, "gpt-oss", wide | where), name=str(index))
        for index, where in enumerate([layout(), layout(sequence=2, sequence_mode="ring_attn")])
    ]
    whole, split = (oracle.training("gpt-oss", run) for run in runs)
    oracle.assert_same_training(split, whole, oracle.weights("gpt-oss"))


@pytest.mark.parametrize(
    ("model", "reason"), [("mistral", "sliding windows"), ("qwen3.5", "linear attention")]
)
def test_ring_attention_names_the_mode_that_can(oracle, workspace, model, reason):
    settings = oracle.settings(workspace, model, layout(sequence=2, sequence_mode="ring_attn"))
    assert f'{reason}; use "all_to_all"' in workspace.train(settings, status=2).outcome.stderr


@pytest.mark.parametrize("gpus", [0, 1])
@pytest.mark.parametrize("model", ["gpt-oss", "qwen3.5"])
def test_samples_of_many_chunks_and_windows(oracle, workspace, model, gpus):
    draw = random.Random(0)
    samples = [decoder_sample(length, length - 1, draw) for length in (150, 2, 64, 97)]
    if gpus:
        workspace.use_gpus(gpus)
    settings = layout(chunks=1) | {"data.seq_len": 150, "train.batch_size": 4, "train.steps": 1}
    oracle.check(workspace, model, settings, samples=samples)


@pytest.mark.parametrize("model", RECENT_FP8_MODELS)
@pytest.mark.parametrize(
    ("precision", "gpus"), [("bf16", 0), ("bf16", 1), ("fp16", 0), ("fp8", 0), ("fp8", 1)]
)
def test_precisions(oracle, workspace, model, precision, gpus):
    if gpus:
        workspace.use_gpus(gpus)
    settings = {"train.precision": precision, "fp8.recipe": "current", "train.loss_scale": 256}
    run = check_within_rounding(oracle, workspace, model, settings | layout(chunks=2))
    assert "LibTorch's own operators" not in run.outcome.stderr
