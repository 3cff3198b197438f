"""zero_group, zero_parameters and prefetch."""

import pytest

from layouts import layout
from long_runs import assert_identical, settings_for
from program import ROOT
from test_zero import ADAMW, BLOCK, ELEMENTS, LARGE, LORA

HYBRID = [
    ("llama-tied", layout(2, 4, zero=1, zero_group=2, chunks=2) | ADAMW, 4),
    ("qwen2", layout(1, 6, zero=2, zero_group=3, schedule="zb-h1", chunks=2), None),
    ("t5", layout(2, 4, zero=3, zero_group=2, schedule="zbv", prefetch=0, chunks=2), 2),
    ("gpt2", layout(1, 2, zero=3, zero_group=1, tensor=2, chunks=2) | LORA, 4),
    ("qwen2", layout(1, 2, zero=3, zero_group=1, sequence=2, sequence_mode="ring_attn"), 4),
    ("llama-pad-tied", layout(1, 4, zero=3, zero_group=2, zero_parameters=0.5, prefetch=3), 4),
    ("t5-gated", layout(2, 2, zero=3, zero_parameters=0.3, offload="all", recompute=True), None),
]


@pytest.mark.parametrize("how", ["ordered", "native", "nccl"])
@pytest.mark.parametrize(("model", "where", "ranks"), HYBRID)
def test_trains_the_unsplit_model(oracle, workspace, model, where, ranks, how):
    if how == "nccl":
        workspace.use_gpus(8)
    collectives = {"parallel.collectives": "ordered" if how == "ordered" else "native"}
    oracle.check(workspace, model, where | collectives, ranks=ranks)


def test_resuming_changes_no_bit_and_takes_any_other_group(workspace):
    settings = settings_for(workspace) | layout(1, 4, zero=3, zero_group=2, zero_parameters=0.5)
    unbroken = workspace.train(settings, name="unbroken")
    workspace.train(settings | {"train.steps": 3})
    assert_identical(workspace.train(settings), unbroken)
    workspace.train(settings | {"train.steps": 3}, name="other")
    other = workspace.train(
        settings | layout(1, 3, zero=2, zero_group=None, zero_parameters=None), name="other"
    )
    assert other.losses == pytest.approx(unbroken.losses, rel=1e-5)


def held(workspace, where, ranks=None):
    """By kind, the most bytes that a worker held."""
    run = workspace.train(LARGE | where, "--overwrite", ranks=ranks)
    workers = run.events("end")[0]["held_bytes"]
    return {kind: max(worker[kind] for worker in workers) for kind in workers[0]}


@pytest.mark.parametrize("share", [0, 0.3, 0.6, 1])
def test_a_worker_holds_its_groups_share_of_what_is_sharded(workspace, share):
    where = layout(1, 4, zero=3, zero_group=2, zero_parameters=share, prefetch=0)
    state = held(workspace, where)
    assert state["optimizer"] == pytest.approx(8 * ELEMENTS / 2, rel=0.01)
    kept = ELEMENTS * (1 - share) + ELEMENTS * share / 2
    # Whole blocks are chosen. One is gathered, and a slower worker may still read the last one.
    assert -0.5 <= (state["parameters"] / 4 - kept) / BLOCK <= 2.5


def test_each_prefetched_layer_is_one_more_that_is_held(workspace):
    none, three = (held(workspace, layout(1, 2, zero=3, prefetch=count)) for count in (0, 3))
    assert three["parameters"] - none["parameters"] == pytest.approx(
        3 * 4 * BLOCK, abs=1.05 * 4 * BLOCK
    )


@pytest.mark.parametrize("zero", [2, 3])
@pytest.mark.parametrize(("ranks", "gpus"), [(None, 0), (4, 0), (4, 4)])
def test_four_replicas_hold_little_more_than_their_share_of_gradients(workspace, zero, ranks, gpus):
    if gpus:
        workspace.use_gpus(gpus)
    state = held(workspace, layout(1, 4, zero=zero, chunks=1), ranks)
    assert ELEMENTS <= state["gradients"] <= 1.15 * ELEMENTS


def test_plan_keeps_a_group_within_a_node_where_that_is_faster(workspace):
    def best(ranks):
        pins = ["pipeline.stages=1", "parallel.tensor=1", "parallel.sequence=1", "parallel.zero=3"]
        pins += [f"train.batch_size={4 * ranks}", "train.precision=bf16"]
        flags = [word for pin in pins for word in ("--set", pin)]
        command = ["plan", ROOT / "examples/qwen2-7b.toml", "-n", ranks, "--hardware", "h100"]
        return workspace.actorpp(*command, *flags, "--json").json()["plans"][0]

    assert best(8)["zero_group"] == 8
    assert best(64)["zero_group"] == 8


@pytest.mark.parametrize(
    ("where", "problem"),
    [
        (layout(1, 4, zero=1, zero_group=3), "3 does not divide the 4 replicas; use 1 or 2 or 4"),
        (layout(1, 4, zero_group=2), "parallel.zero is 0"),
        (layout(1, 2, zero=2, zero_parameters=0.5), "set zero = 3"),
        (layout(1, 2, zero=1, prefetch=2), "set zero = 3"),
    ],
)
def test_refusals(workspace, where, problem):
    assert problem in workspace.train(LARGE | where, status=2).outcome.stderr
