"""parallel.memory_limit, and offload = "auto"."""

import random
import re
import tomllib

import pytest

from layouts import layout
from program import TINY
from samples import decoder_sample

# 13M parameters, so that the limit's megabytes are small steps.
MODEL = TINY | {"model.config.hidden_size": 256, "model.config.intermediate_size": 1024}
MODEL |= {"model.config.num_hidden_layers": 12, "train.batch_size": 2, "train.steps": 4}
MODEL |= {"checkpoint.every": 0, "output.export": False, "pipeline.chunks": 1}
AUTO = {"parallel.offload": "auto"}


def limited(bytes_):
    return {"parallel.memory_limit": f"{int(bytes_)}B"}


def check(workspace, settings):
    return workspace.actorpp("check", workspace.prepare(settings).topology, "--json").json()


def smallest_in(outcome):
    (megabytes,) = re.findall(
        r'smallest limit that this layout can meet is "(\d+)MB"', outcome.stderr
    )
    return int(megabytes) * 10**6


def test_the_least_offload_that_fits(workspace):
    workspace.emulate(1)
    resident = check(workspace, MODEL)["needed_bytes"]
    assert check(workspace, MODEL | AUTO)["offload"] == {"optimizer": 0, "parameters": 0}
    limit = limited(resident - 40e6)
    chosen = check(workspace, MODEL | AUTO | limit)
    assert chosen["fits"]
    less = {"optimizer": round(chosen["offload"]["optimizer"] - 0.01, 2), "parameters": 0}
    assert check(workspace, MODEL | {"parallel.offload": less})["needed_bytes"] > resident - 40e6
    refused = workspace.train(MODEL | limit, status=2)
    assert 'offload = "auto" would meet yours' in refused.outcome.stderr


@pytest.mark.parametrize("gpus", [0, 1])
def test_a_limit_that_nothing_meets_names_the_smallest_that_can_be(workspace, gpus):
    if gpus:
        workspace.emulate(gpus, "--no-values")
    refused = workspace.train(MODEL | AUTO | limited(1e6), status=2)
    assert not refused.steps
    smallest = smallest_in(refused.outcome)
    assert smallest_in(workspace.actorpp("check", refused.topology, status=2)) == smallest
    workspace.train(MODEL | AUTO | limited(smallest - 1e6), status=2)
    workspace.take_counts() if gpus else None
    (end,) = workspace.train(MODEL | AUTO | limited(smallest)).events("end")
    assert (end["held_bytes"][0]["offloaded"] > 0) == (gpus > 0)
    if gpus:
        overhead = check(workspace, MODEL | AUTO | limited(smallest))["workers"][0][
            "overhead_bytes"
        ]
        assert workspace.take_counts()[0]["peak_bytes"] + overhead <= smallest


def test_a_peak_above_the_estimate_raises_the_offload(oracle, workspace):
    """LibTorch's operators take more than the kernels that the estimate is for."""
    workspace.emulate(1, "--no-values")
    settings = MODEL | {"data.seq_len": 1024, "model.config.attention_dropout": 0.1}
    settings |= limited(check(workspace, settings)["needed_bytes"] - 10e6) | AUTO
    run = workspace.train(settings, env={"ACTORPP_FUSED_KERNELS": "0"})
    first = tomllib.loads((run.dir / "resolved.toml").read_text())["parallel"]["offload"]
    (percent,) = re.findall(r"goes on with offload of (\d+%|all) ", run.outcome.stderr)
    assert percent == "all" or int(percent[:-1]) > 100 * first["optimizer"]


@pytest.mark.parametrize("where", [layout(1, 1), layout(2, 2, zero=3), layout(1, 2, zero=1)])
def test_a_corrected_offload_trains_the_unsplit_model(oracle, workspace, where):
    """The estimate has cuBLAS's workspaces, which dwarf this model and which it hardly needs."""
    workspace.emulate(4)
    draw = random.Random(0)
    samples = [decoder_sample(12, 11, draw) for _ in range(8)]
    settings = where | {"optimizer.name": "adamw", "optimizer.lr": 0.01, "optimizer.eps": 1e-3}
    settings |= {"train.steps": 4, "data.seq_len": 12}
    workers = where["pipeline.stages"] * where["parallel.replicas"]
    topology = workspace.prepare(
        oracle.settings(workspace, "llama-tied", settings, samples)
    ).topology
    needed = workspace.actorpp("check", topology, "-n", workers, "--json").json()["needed_bytes"]
    settings |= AUTO | limited(needed - 5000)
    run = oracle.check(workspace, "llama-tied", settings, ranks=workers, samples=samples)
    assert "by the peak measured up to step 2, the run goes on with" in run.outcome.stderr


def test_a_limit_adds_no_memory_to_a_device(workspace):
    topology = workspace.prepare(MODEL | limited(500e9)).topology
    for command in "check", "plan":
        answer = workspace.actorpp(command, topology, "--hardware", "h100", "--json").json()
        assert answer["memory_bytes"] == 80e9
    assert (
        check(workspace, MODEL | limited(1e15))["memory_bytes"]
        == check(workspace, MODEL)["memory_bytes"]
    )


def test_generating_offloads_nothing_for_the_optimizers_sake(workspace):
    workspace.emulate(1, "--no-values")
    settings = MODEL | AUTO | limited(check(workspace, MODEL)["needed_bytes"] - 110e6)
    assert check(workspace, settings)["offload"]["parameters"] > 0
    command = ["--prompt", "a", "--max-new-tokens", 1]
    peaks = []
    for each in MODEL, settings:
        workspace.actorpp("generate", workspace.prepare(each).topology, *command)
        peaks.append(workspace.take_counts()[-1]["peak_bytes"])
    assert peaks[0] == peaks[1]
