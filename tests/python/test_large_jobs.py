"""More ranks than any other test has, and groups whose collectives take several rounds."""

import pytest

from layouts import layout

WIDE_BATCH = {"train.batch_size": 40, "train.steps": 2}


@pytest.mark.parametrize(("replicas", "zero"), [(17, 0), (19, 1), (18, 2), (20, 3)])
def test_groups_of_more_than_16(oracle, workspace, replicas, zero):
    oracle.check(workspace, "llama-tied", layout(1, replicas, zero=zero) | WIDE_BATCH)


def test_such_a_group_on_gpus(oracle, workspace):
    workspace.use_gpus(2)
    oracle.check(workspace, "gpt2", layout(1, 17, zero=1, barrier=False) | WIDE_BATCH)


def test_64_ranks_resume_train_save_and_export(oracle, workspace):
    first = WIDE_BATCH | {"train.steps": 1, "checkpoint.every": 1}
    workspace.train(oracle.settings(workspace, "llama-tied", layout(2, 2, zero=1) | first))
    settings = layout(2, 32, zero=1, barrier=False) | first | {"checkpoint.snapshot_every": 1}
    run = oracle.check(workspace, "llama-tied", settings | {"train.steps": 3}, ranks=64)
    assert [event["step"] for event in run.events("resume")] == [1]
    assert len(list(run.dir.glob("checkpoints/step-3/part-*"))) == 64
