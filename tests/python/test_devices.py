"""Devices and transports. On a GPU no bit is promised."""

import json
import shlex

import pytest

import program
from layouts import layout
from long_runs import settings_for, start_endless, wait_until
from program import NO_GPU, ROOT, TINY


@pytest.mark.parametrize(
    ("key", "value"), [("pipeline.device", "cuda"), ("pipeline.device_map", ["cuda:0", "cuda:1"])]
)
def test_cuda_where_there_is_none_is_refused_once(workspace, key, value):
    run = workspace.train(TINY | layout(2) | {key: value}, ranks=2, env=NO_GPU, status=2)
    assert run.outcome.stderr.count(f"{key}: asks for CUDA, but") == 1


def test_auto_without_a_gpu_is_the_cpu(workspace):
    settings = TINY | {"pipeline.device": "auto", "parallel.transport": "mpi"}
    run = workspace.train(settings, ranks=2, env=NO_GPU | {"LD_DEBUG": "files"})
    assert 'device = "cpu"' in (run.dir / "resolved.toml").read_text()
    assert "libtorch_cuda" not in run.outcome.stderr


def test_nccl_on_the_cpu_is_refused(workspace):
    run = workspace.train(TINY | {"pipeline.device": "cpu", "parallel.transport": "nccl"}, status=2)
    assert "parallel.transport: NCCL joins GPUs" in run.outcome.stderr


@pytest.mark.parametrize("transport", ["nccl", "mpi"])
@pytest.mark.parametrize(
    ("model", "where"),
    [("llama-tied", layout(2, schedule="zbv")), ("t5", layout(1, 2))],
    ids=["stages", "replicas"],
)
def test_two_ranks(oracle, workspace, transport, model, where):
    workspace.use_gpus(1)
    wrapper = workspace.folder / "apart"
    command = shlex.join(map(str, [ROOT / "tests/support/nccl-apart", program.ACTORPP]))
    wrapper.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    wrapper.chmod(0o755)
    workspace.program = [wrapper]
    run = oracle.check(workspace, model, where | {"parallel.transport": transport}, ranks=2)
    assert ("over NCCL" if transport == "nccl" else "NCCL is not used") in run.outcome.stderr


def test_out_of_memory_names_the_stage(workspace):
    workspace.use_gpus(1, "--no-values")
    logits_of_a_terabyte = {"model.config.vocab_size": 2**20, "train.batch_size": 2**14}
    unchunked = layout(2, chunks=1, offload="all")
    run = workspace.train(TINY | unchunked | logits_of_a_terabyte, status=1)
    assert "stage 1" in run.outcome.stderr
    assert "out of memory" in run.outcome.stderr
    assert "pipeline.chunks" in run.outcome.stderr


def test_spans_and_memory_are_measured(workspace):
    workspace.use_gpus(1)
    run = workspace.train(TINY | layout(2, chunks=2) | {"output.trace": [2, 2]})
    events = json.loads((run.dir / "trace.json").read_text())["traceEvents"]
    assert sum(event.get("dur", 0) > 0 for event in events) >= 2 * 2 * 2
    assert run.events("end")[0]["peak_memory_bytes"][0] > 0


def test_moving_and_resuming_go_on_with_the_same_training(workspace):
    settings = settings_for(workspace, num_hidden_layers=12) | layout(2, chunks=4, layers=[11, 1])
    settings |= {"optimizer.lr": 1e-4}
    run, process, _ = start_endless(workspace, settings | {"supervisor.rebalance": True}, ranks=2)
    move = wait_until(lambda: run.events("rebalance"), process)[0]
    wait_until(lambda: run.steps[-1]["step"] >= move["step"] + 2, process)
    process.terminate()
    workspace.finish(process, 75)

    settings |= {"train.steps": run.steps[-1]["step"] + 2}
    run = workspace.train(settings)
    assert len(run.events("resume")) == 1
    assert run.losses == pytest.approx(workspace.train(settings, name="unbroken").losses, rel=1e-4)
