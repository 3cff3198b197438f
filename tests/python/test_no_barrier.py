"""Steps that run ahead of the gradient norm train the model that waits for it."""

import itertools
import statistics

import pytest

from layouts import layout, on_ranks
from long_runs import assert_identical, settings_for
from program import TINY

AHEAD = {"pipeline.barrier": False}
ADAM = {"optimizer.name": "adamw", "optimizer.lr": 0.01, "optimizer.eps": 1e-3}
MUON = {"optimizer.name": "muon"}


def median_norm(run):
    return statistics.median(step["grad_norm"] for step in run.steps if not step.get("skipped"))


def assert_a_step_was_abandoned(run, limit):
    """One runs ahead of a step that follows an unclipped one."""
    clipped = [step.get("skipped") or step["grad_norm"] > limit for step in run.steps[:-1]]
    assert (False, True) in itertools.pairwise(clipped)


@pytest.mark.parametrize("gpus", [0, 4])
@pytest.mark.parametrize(
    ("settings", "ranks"),
    [
        on_ranks(4, stages=4, schedule="zb-h2", chunks=8),
        on_ranks(2, stages=2, replicas=2, schedule="auto", zero=1),
        on_ranks(2, stages=2, replicas=2, schedule="dualpipev", zero=3, offload="all"),
    ],
)
def test_clipping_now_and_then_against_the_oracle(oracle, workspace, settings, ranks, gpus):
    settings = settings | AHEAD | ADAM | {"train.steps": 7, "train.batch_size": 3}
    unclipped = workspace.train(oracle.settings(workspace, "llama", settings), name="unclipped")
    if gpus:
        workspace.use_gpus(gpus)
    settings["optimizer.clip_norm"] = limit = median_norm(unclipped)
    assert_a_step_was_abandoned(oracle.check(workspace, "llama", settings, ranks=ranks), limit)


@pytest.mark.parametrize(
    "settings",
    [
        {"parallel.replicas": 2, "parallel.zero": 2, "train.eval_every": 5, "checkpoint.every": 7},
        MUON | {"parallel.tensor": 2},
        {"train.precision": "fp8", "model.config.hidden_size": 48, "fp8.amax_history": 2},
        {"train.precision": "fp16", "train.loss_scale": 2**20},
        {"pipeline.layers": [4, 0], "supervisor.rebalance": True},
    ],
    ids=["zero", "muon", "fp8", "fp16", "moves"],
)
def test_no_bit_changes(workspace, settings):
    settings = settings_for(workspace) | {"train.steps": 14, "train.batch_size": 4} | settings
    settings |= {"model.config.intermediate_size": 48, "pipeline.schedule": "zb-h2"}
    settings |= {"data.eval": settings["data.train"]}
    unclipped = workspace.train(settings | {"optimizer.clip_norm": 0}, name="unclipped")
    settings["optimizer.clip_norm"] = limit = median_norm(unclipped)
    ahead, waiting = workspace.train(settings | AHEAD, ranks=2), workspace.train(settings, name="w")
    assert_a_step_was_abandoned(ahead, limit)
    assert_identical(ahead, waiting)
    assert [e["loss"] for e in ahead.events("eval")] == [e["loss"] for e in waiting.events("eval")]


@pytest.mark.parametrize(
    ("model", "more"),
    [
        ("llama", MUON),
        ("llama-fp8", {"train.precision": "fp8"}),
        ("deepseek", {"moe.balance": "bias"}),
    ],
)
def test_replicas_on_one_gpu_keep_what_others_still_read(oracle, workspace, model, more):
    """These three write the gradient before the verdict."""
    workspace.use_gpus(1)
    settings = oracle.settings(workspace, model, layout(2, 2) | more)
    assert_identical(workspace.train(settings | AHEAD), workspace.train(settings, name="waiting"))


def test_a_skipped_step_is_taken_back(oracle, workspace):
    samples = oracle.samples("llama")[:10]
    samples[4:6] = [{"input_ids": [1, 2, 3], "labels": [-100] * 3}] * 2
    settings = (
        layout(2, schedule="zb-h2") | AHEAD | ADAM | {"train.batch_size": 2, "train.steps": 5}
    )
    run = oracle.check(workspace, "llama", settings, ranks=2, samples=samples)
    assert [step["step"] for step in run.steps if step.get("skipped")] == [3]


def test_simulate_gives_the_period(workspace):
    bare = ["simulate", "--schedule", "zb-h2", "--stages", 4, "--chunks", 8, "--json"]
    answer = workspace.actorpp(*bare, "--no-barrier").json()
    assert (answer["makespan"], answer["period"], answer["bubble"]) == (27, 24, 0)
    assert "period" not in workspace.actorpp(*bare).json()

    run = workspace.prepare(TINY | layout(2, schedule="zb-h2", device="cuda"))
    command = ["simulate", run.topology, "-n", 2, "--hardware", "h100", "--json"]
    waiting, ahead = (workspace.actorpp(*command, *more).json() for more in ([], ["--no-barrier"]))
    assert ahead["step_seconds"] < waiting["step_seconds"]
