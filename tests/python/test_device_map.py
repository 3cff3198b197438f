"""A T5 device map that covers one stack, and microbatch_size."""

import tomllib

import pytest

from layouts import SCHEDULES, layout
from program import TINY

T5 = {"model.config.model_type": "t5", "model.config.d_model": 16, "model.config.d_ff": 32}
T5 |= {"model.config.num_heads": 2, "model.config.d_kv": 8, "model.config.vocab_size": 256}
T5 |= {"model.config.num_layers": 12, "data.train": "random", "data.seq_len": 8}
T5 |= {"pipeline.device_map": "0:0-3,1:3-12"}


def test_each_device_holds_a_piece_of_both_stacks(workspace):
    topology = workspace.prepare(T5 | {"pipeline.device": "cuda"}).topology
    workers = workspace.actorpp("check", topology, "-n", 2, "--json").json()["workers"]
    assert [(worker["device"], worker["layers"]) for worker in workers] == [
        ("cuda:0", "embedding, blocks 0-2, 12-14"),
        ("cuda:1", "blocks 3-11, 15-23, head"),
    ]


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_trains_the_unsplit_model(oracle, workspace, schedule):
    if schedule in ("1f1b", "zbv"):
        workspace.use_gpus(4)
    blocks = oracle.blocks("t5") // 2
    settings = {"pipeline.device_map": f"1:0-1,0:1-{blocks}", "pipeline.schedule": schedule}
    settings |= {"parallel.replicas": 2, "pipeline.recompute": [1, 0], "pipeline.chunks": 3}
    run = oracle.check(workspace, "t5", settings, ranks=2)
    first, again = (
        workspace.actorpp("check", file, "-n", 2, "--json").json()
        for file in (run.topology, run.dir / "resolved.toml")
    )
    assert first["stage_of_piece"] == [0, 1, 0, 1]
    assert again == first


def test_stacks_of_two_sizes_are_refused(workspace):
    run = workspace.train(T5 | {"model.config.num_decoder_layers": 6}, status=2)
    assert "the encoder has 12 blocks and the decoder 6" in run.outcome.stderr


@pytest.mark.parametrize(
    ("size", "replicas", "chunks"), [(2, 2, 2), (3, 1, 3), (2, 3, 2), (9, 1, 1)]
)
def test_microbatch_size(oracle, workspace, size, replicas, chunks):
    """Of a batch of 8."""
    run = oracle.check(workspace, "llama", layout(2, replicas, microbatch_size=size))
    assert tomllib.loads((run.dir / "resolved.toml").read_text())["pipeline"]["chunks"] == chunks


def test_plan_keeps_a_microbatch_size_and_chunks_contradict_it(workspace):
    topology = workspace.prepare(TINY | {"train.batch_size": 48, "pipeline.chunks": 5}).topology
    size = ["--set", "pipeline.microbatch_size=3"]
    for plan in workspace.actorpp("plan", topology, "-n", 4, *size, "--json").json()["plans"]:
        assert plan["replicas"] * plan["chunks"] * 3 == 48
    outcome = workspace.actorpp("check", topology, *size, "--set", "pipeline.chunks=2", status=2)
    assert "pipeline.chunks is given too" in outcome.stderr
