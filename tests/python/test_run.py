"""What a run prints, writes and loads."""

import math
import os
import tomllib

import pytest

from layouts import layout
from program import ROOT, TINY, Run


def test_quickstart_learns_on_eight_ranks(workspace):
    run = Run(ROOT / "examples/quickstart.toml", workspace.folder / "runs/quickstart")
    workspace.actorpp("run", run.topology, "--set", "train.steps=20", ranks=8)
    (start,) = run.events("start")
    assert (start["ranks"], start["stages"], start["replicas"]) == (8, 4, 2)
    assert run.losses[0] > math.log(256) - 0.3 > 4 > run.losses[-1]


def test_outputs(workspace):
    run = workspace.train(TINY | layout(2, 2) | {"output.trace": True}, ranks=4)
    kinds = [event["event"] for event in run.events() if event["event"] != "checkpoint"]
    assert kinds == ["start", "step", "step", "step", "end"]
    assert [event["tokens"] for event in run.steps] == [8 * 15] * 3
    assert len(run.events("end")[0]["peak_memory_bytes"]) == 4
    for name in ["checkpoints/step-3", "model/config.json", "report.html", "trace.json"]:
        assert (run.dir / name).exists(), name


def test_resolved_topology_repeats_the_run(workspace):
    first = workspace.train(TINY | {"pipeline.stages": 2}, ranks=4)
    again = Run(first.dir / "resolved.toml", workspace.folder / "again")
    workspace.actorpp("run", again.topology, "--set", f"output.dir='{again.dir}'", ranks=4)
    assert again.losses == first.losses


@pytest.mark.parametrize(("workers_a_core", "expected"), [(0, True), (2, False)])
def test_rebalancing_is_on_unless_workers_share_cores(workspace, workers_a_core, expected):
    replicas = max(1, workers_a_core * len(os.sched_getaffinity(0)))
    run = workspace.train(TINY | layout(1, replicas))
    resolved = tomllib.loads((run.dir / "resolved.toml").read_text())
    assert resolved["supervisor"]["rebalance"] == expected


def test_run_starts_by_printing_what_check_prints(workspace):
    run = workspace.prepare(TINY | layout(2, 2))
    table, _ = workspace.actorpp("check", run.topology, "-n", 4).stdout.split("Memory:")
    assert "PP+DP" in table and table.count("cpu") == 4
    assert workspace.actorpp("run", run.topology, ranks=4).stdout.startswith(table)


def test_cpu_run_does_not_load_the_cuda_library(workspace):
    run = workspace.train(TINY | {"pipeline.device": "cpu"}, env={"LD_DEBUG": "files"})
    assert "libtorch_cpu" in run.outcome.stderr
    assert "libtorch_cuda" not in run.outcome.stderr


def test_run_warns_of_idle_keys_and_of_memory(workspace):
    workspace.write_jsonl("ids.jsonl", [{"input_ids": [1, 2]}] * 8)
    settings = TINY | {"data.train": "ids.jsonl", "train.threads": 1}
    assert workspace.train(settings).outcome.stderr == ""
    idle = {"train.eval_every": 1, "output.trace": [4, 5]}
    vast = {"data.seq_len": 1 << 24, "train.batch_size": 4096, "train.steps": 1}
    warnings = workspace.train(settings | idle | vast, name="warned").outcome.stderr
    assert all(part in warnings for part in ["train.eval_every", "output.trace", "actorpp plan"])
