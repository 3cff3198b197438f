"""Sequence parallelism in the tensor group together with context parallelism."""

import pytest

from layouts import layout
from long_runs import settings_for
from program import TINY

LISTS = [
    [tensor, context]
    for tensor in ("split_gather", "ring")
    for context in ("all_to_all", "ring_attn")
]


@pytest.mark.parametrize("modes", LISTS, ids="+".join)
@pytest.mark.parametrize(
    ("model", "where", "ranks", "gpus"),
    [
        ("llama-pad-tied", layout(2, tensor=2, sequence=3, schedule="zb-h1", chunks=8), 3, 0),
        ("gpt2", layout(1, 2, tensor=2, sequence=2, zero=3) | {"model.lora.rank": 2}, None, 0),
        ("qwen3", layout(tensor=2, sequence=2, recompute=True, chunks=2), 2, 4),
    ],
)
def test_trains_the_unsplit_model(oracle, workspace, model, where, ranks, gpus, modes):
    if gpus:
        workspace.use_gpus(gpus)
    oracle.check(workspace, model, where | {"parallel.sequence_mode": modes}, ranks=ranks)


@pytest.mark.parametrize("modes", LISTS, ids="+".join)
def test_dropout_is_that_of_one_worker(workspace, modes):
    settings = settings_for(workspace, "gpt2")
    both = layout(tensor=2, sequence=2, sequence_mode=modes[::-1])
    one = workspace.train(settings | layout(), name="one")
    assert workspace.train(settings | both).losses == pytest.approx(one.losses, rel=1e-5)


def test_check_counts_both_savings(workspace):
    def memory(modes):
        settings = TINY | {"data.seq_len": 1024} | layout(tensor=2, sequence=2, sequence_mode=modes)
        answer = workspace.actorpp("check", workspace.prepare(settings).topology, "--json").json()
        assert answer["sequence_mode"] == modes
        return answer["workers"][0]["memory_bytes"]

    assert memory(["split_gather", "ring_attn"]) < 0.95 * memory("ring_attn")


@pytest.mark.parametrize(
    ("where", "problem"),
    [
        (
            layout(tensor=2, sequence_mode=["split_gather", "ring"]),
            "one mode for the tensor workers",
        ),
        (layout(tensor=2, sequence_mode=LISTS[0]), "take that mode out of the list"),
        (layout(tensor=2, sequence=2, sequence_mode="ring"), 'as in ["ring", "ring_attn"]'),
    ],
)
def test_refusals(workspace, where, problem):
    assert problem in workspace.train(TINY | where, status=2).outcome.stderr
