"""Python scripts under mpirun."""

import signal
import textwrap
import time
from pathlib import Path

import pytest

from program import TIME_LIMIT_SECONDS

PROLOGUE = f"""
import sys, time, torch, actorpp
from functools import partial
sys.path.insert(0, {str(Path(__file__).parent)!r})
from own_layers import *
"""


def start(workspace, code, ranks):
    script = workspace.folder / "script.py"
    script.write_text(f"{PROLOGUE}DEVICE = {workspace.device!r}\n{textwrap.dedent(code)}")
    workspace.use_python(script)
    return workspace.start(ranks=ranks)


@pytest.mark.parametrize("gpus", [0, 2])
def test_random_layouts_train_as_torch_does(workspace, gpus):
    if gpus:
        workspace.use_gpus(gpus)
    code = f"""
        import random
        from layouts import SCHEDULES
        draw = random.Random({gpus})
        for schedule in SCHEDULES:
            stages = 2 if DEVICE == "cuda" else draw.randint(1, 2)
            pipeline = dict(stages=stages, schedule=schedule, chunks=draw.randint(2, 4),
                            recompute=draw.random() < 0.5, barrier=draw.random() < 0.5)
            if DEVICE == "cuda" and draw.random() < 0.5 and schedule in ("gpipe", "1f1b", "zb-h1"):
                pipeline["stages"] = 1
            parallel = dict(zero=draw.randint(0, 3), offload=draw.choice(["none", "all"]),
                            replicas=2 // pipeline["stages"] if DEVICE == "cuda" else 2)
            make = draw.choice([partial(torch.optim.SGD, lr=0.1, momentum=0.5),
                                partial(torch.optim.Adam, lr=0.05, eps=1e-3)])
            stated = topology(DEVICE, pipeline=pipeline, parallel=parallel)
            print(stated, flush=True)
            with actorpp.Runtime(stated, MODEL, DATA, optimizer=make) as runtime:
                assert runtime.ranks() == 2
                assert_trains_as_torch(runtime, make)
    """
    workspace.finish(start(workspace, code, ranks=2))


def test_groups_of_mpi4py_train_apart(workspace):
    code = """
        from mpi4py import MPI
        world = MPI.COMM_WORLD
        group = world.Split(world.rank // 2)
        sgd = partial(torch.optim.SGD, lr=0.1 if world.rank < 2 else 0.02)
        runtime = actorpp.Runtime(topology(DEVICE), MODEL, DATA, comm=group, optimizer=sgd)
        assert_trains_as_torch(runtime, sgd)
        if (sizes := world.gather((runtime.rank(), runtime.ranks()))) is not None:
            print(sizes)
    """
    assert workspace.finish(start(workspace, code, ranks=3)).stdout == "[(0, 2), (1, 2), (0, 1)]\n"


def test_an_exception_in_a_layer_is_printed_once(workspace):
    code = """
        calls = []
        def fragile(values):
            calls.append(1)
            if len(calls) == 7:
                raise KeyError("on purpose")
        layers = {"a": lambda: torch.nn.Linear(2, 2), "b": actorpp.Layer(forward=fragile)}
        model = actorpp.Model(layers, lambda values: values["x"].mean())
        runtime = actorpp.Runtime(topology(DEVICE, pipeline={"stages": 2, "chunks": 4}), model)
        while True:
            runtime.step(torch.ones(8, 2))
    """
    text = workspace.finish(start(workspace, code, ranks=2), status=1).stderr
    assert text.count("KeyError: 'on purpose'") == 1
    assert 'rank 1, stage 1, replica 0, step 2, microbatch 2, in the forward: layer "b"' in text
    assert "in fragile" in text


def test_a_rank_that_fails_between_runtimes_ends_the_job(workspace):
    code = """
        actorpp._ranks.EXIT_SECONDS = 1
        with actorpp.Runtime(topology(DEVICE), MODEL) as runtime:
            rank = runtime.rank()
        assert rank == 0, "on purpose"
        actorpp.Runtime(topology(DEVICE), MODEL)
    """
    outcome = workspace.finish(start(workspace, code, ranks=2), status=None)
    assert outcome.status != 0
    assert outcome.stderr.count("AssertionError: on purpose") == 1


@pytest.mark.parametrize("other", ["actorpp.Runtime({}, MODEL)", "time.sleep(1000)", "1 / 0"])
def test_a_rank_that_fails_before_its_first_runtime_ends_the_job(workspace, other):
    code = f"""
        import os
        actorpp._ranks.EXIT_SECONDS = {60 if other == "1 / 0" else 1}
        1 / int(os.environ["PMI_RANK"])
        {other}
    """
    outcome = workspace.finish(start(workspace, code, ranks=2), status=None)
    assert outcome.status != 0
    assert outcome.stderr.count("ZeroDivisionError: ") == 1


@pytest.mark.parametrize(
    ("ranks", "number"), [(None, signal.SIGINT), (2, signal.SIGINT), (None, signal.SIGTERM)]
)
def test_a_signal_saves_and_then_reaches_its_handler(workspace, ranks, number):
    code = """
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        stated = topology(DEVICE, train={"steps": 10**9}, output={"dir": "run"})
        runtime = actorpp.Runtime(stated, MODEL, DATA)
        runtime.on_event(lambda event: isinstance(event, actorpp.StepEvent) and open("on", "w"))
        try:
            runtime.train()
        except KeyboardInterrupt:
            assert actorpp.checkpoint_step("run") == runtime.steps_taken() > 0
            runtime.step()
            sys.stdout.write("goes on\\n")
    """
    process = start(workspace, code, ranks)
    deadline = time.monotonic() + TIME_LIMIT_SECONDS
    while not (workspace.folder / "on").exists() and time.monotonic() < deadline:
        assert process.poll() is None, workspace.finish(process)
        time.sleep(0.02)
    process.send_signal(number)
    assert workspace.finish(process).stdout.count("goes on") == (ranks or 1)
