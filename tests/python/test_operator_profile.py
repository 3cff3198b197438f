"""output.profile."""

import json

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from layouts import layout
from program import TINY

PROFILED = TINY | {"output.profile": True, "output.trace": [2, 3], "train.steps": 4}


def operators(run):
    table = json.loads((run.dir / "operators.json").read_text())
    return table, {row["name"]: row for row in table["operators"]}


def pytorchs_matmul_flops():
    prefix = "model.config."
    config = {key.removeprefix(prefix): TINY[key] for key in TINY if key.startswith(prefix)}
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**config)
    )
    tokens = torch.zeros(TINY["train.batch_size"], TINY["data.seq_len"], dtype=torch.long)
    with FlopCounterMode(display=False) as counter:
        model(tokens, logits_to_keep=TINY["data.seq_len"] - 1).logits.sum().backward()
    return counter.get_flop_counts()["Global"][torch.ops.aten.mm]


@pytest.mark.parametrize(
    ("where", "ranks", "gpus"),
    [
        (layout(), None, 0),
        (layout(2, 2, zero=3, schedule="zb-h1"), 2, 0),
        (layout(2, tensor=2), 2, 4),
    ],
)
def test_the_operators_make_up_the_step(workspace, where, ranks, gpus):
    if gpus:
        workspace.use_gpus(gpus)
    run = workspace.train(PROFILED | where, ranks=ranks)
    table, rows = operators(run)
    assert table["profiled_steps"] == [2, 3]
    assert sum(row["share"] for row in rows.values()) == pytest.approx(1)
    assert {"attention", "attention backward", "norm", "adamw", "idle", "other"} <= rows.keys()
    workers = len(run.events("end")[0]["held_bytes"])
    assert ("collective" in rows) == (workers > 1)
    assert rows["matmul"]["flops"] * workers == pytest.approx(pytorchs_matmul_flops(), rel=1e-6)
    assert rows["adamw"]["bound"] == "memory"
    assert rows["matmul"]["ceiling_share"] > 0
    assert rows["idle"]["ceiling_share"] is None
    assert "<td>matmul<td>" in (run.dir / "report.html").read_text()

    plain = workspace.train(PROFILED | where | {"output.profile": False}, name="plain", ranks=ranks)
    assert run.losses == plain.losses
    peaks = [max(each.events("end")[0]["peak_memory_bytes"]) for each in (run, plain)]
    assert peaks[0] < peaks[1] + 50e6, "measuring the ceilings is no part of the run"
    assert not (plain.dir / "operators.json").exists()


def test_without_a_trace_all_timed_steps_count(workspace):
    settings = PROFILED | {"output.trace": None, "train.precision": "fp8"}
    table, rows = operators(workspace.train(settings))
    assert table["profiled_steps"] == [2, 4]
    assert rows["fp8 matmul"]["ceiling_share"] > 0
    again = workspace.train(settings | {"output.profile": False}, "--overwrite")
    assert not (again.dir / "operators.json").exists()


def test_another_programs_file_is_not_replaced(workspace):
    run = workspace.prepare(PROFILED)
    run.dir.mkdir(parents=True)
    (run.dir / "operators.json").write_text("[1]")
    assert "no run wrote" in workspace.train(PROFILED, status=2).outcome.stderr
    assert (run.dir / "operators.json").read_text() == "[1]"
