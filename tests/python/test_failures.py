"""Signals, crashes, freezes and full disks lose nothing, and `launch` carries on after them."""

import os
import runpy
import signal
import subprocess
import sys

import psutil
import pytest

from long_runs import (
    assert_resumes_exactly,
    checkpoint_steps,
    settings_for,
    snapshot,
    start_endless,
    wait_until,
)
from program import ACTORPP, ROOT

EVERY_STEP = {"checkpoint.every": 1, "checkpoint.keep": 1}


def lay_trap(run, pids, make):
    """Has `make` put something where rank 1 will soon write its part. Returns the step and path."""
    os.kill(pids[1], signal.SIGSTOP)
    step = run.steps[-1]["step"] + 4
    part = run.dir / f"checkpoints/.step-{step}.partial/part-00001.safetensors"
    part.parent.mkdir(parents=True)
    make(part)
    os.kill(pids[1], signal.SIGCONT)
    return step, part


def start_launch(workspace, settings, *options, ranks=2):
    return start_endless(workspace, settings, "launch", "-n", ranks, *options, ranks=None)


def await_restart(run, process):
    starts = len(run.events("start"))
    wait_until(lambda: len(run.events("start")) > starts, process)
    steps = len(run.events("step"))
    wait_until(lambda: len(run.events("step")) > steps, process)
    return run.events("start")[-1]["pids"]


@pytest.mark.parametrize(
    ("number", "rank"),
    [(signal.SIGTERM, None), (signal.SIGINT, None), (signal.SIGUSR1, None), (signal.SIGTERM, 1)],
)
def test_signal_finishes_the_step_and_saves(workspace, number, rank):
    settings = settings_for(workspace)
    run, process, pids = start_endless(workspace, settings)
    os.kill(process.pid if rank is None else pids[rank], number)
    workspace.finish(process, 75)
    assert checkpoint_steps(run)[-1] == run.steps[-1]["step"]
    if rank:
        assert_resumes_exactly(workspace, settings, run)


def test_second_interrupt_does_not_wait_for_the_disk(workspace):
    run, process, pids = start_endless(workspace, settings_for(workspace) | EVERY_STEP, ranks=None)
    pids *= 2  # One process hosts both workers.
    step, _ = lay_trap(run, pids, os.mkfifo)
    wait_until(lambda: run.steps[-1]["step"] > step, process)
    process.send_signal(signal.SIGINT)
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(0.3)
    process.send_signal(signal.SIGINT)
    assert workspace.finish(process, None).status not in (0, 2, 75)
    assert checkpoint_steps(run) == [step - 1]


def test_slow_disk_then_a_kill_mid_write(workspace):
    settings = settings_for(workspace) | EVERY_STEP
    run, process, pids = start_endless(workspace, settings)
    # Writing to a pipe waits for its reader.
    step, part = lay_trap(run, pids, os.mkfifo)
    wait_until(lambda: run.steps[-1]["step"] > step, process)
    assert checkpoint_steps(run) == [step - 1]
    with part.open("rb", buffering=0) as disk:
        # Less than the part less the pipe's capacity, so the write is still under way.
        late = b"".join(disk.read(1) for _ in range(40_000))
        os.kill(pids[1], signal.SIGKILL)
        assert workspace.finish(process, None).status not in (0, 2, 75)
    assert checkpoint_steps(run) == [step - 1]

    # Though written after the next update, it held its own step.
    exact = workspace.train(settings | {"train.steps": step}, name="exact", ranks=2)
    assert (exact.dir / f"checkpoints/step-{step}" / part.name).read_bytes().startswith(late)
    assert_resumes_exactly(workspace, settings, run)


@pytest.mark.parametrize(
    ("make", "cause"),
    [(lambda part: part.symlink_to("/dev/full"), "No space left"), (os.mkdir, "can be written")],
)
def test_failed_write_leaves_the_last_checkpoint_whole(workspace, make, cause):
    settings = settings_for(workspace) | EVERY_STEP
    run, process, pids = start_endless(workspace, settings)
    step, part = lay_trap(run, pids, make)
    message = workspace.finish(process, 1).stderr
    assert cause in message and part.name in message
    assert checkpoint_steps(run) == [step - 1]
    workspace.actorpp("export", run.dir, "whole")


def test_diverging_run_stops_and_keeps_its_good_checkpoint(workspace):
    settings = settings_for(workspace) | {"checkpoint.every": 6, "checkpoint.keep": 1}
    before = snapshot(workspace.train(settings).dir / "checkpoints")
    wild = settings | {"optimizer.lr": 1e30, "train.steps": 1000}
    run = workspace.train(wild, "--allow-changes", ranks=2, status=1)
    assert "not finite" in run.outcome.stderr
    assert run.steps[-1]["step"] > 12 and all(event["skipped"] for event in run.steps[8:])
    assert snapshot(run.dir / "checkpoints") == before


@pytest.mark.parametrize("rank", [0, 2])
def test_frozen_rank_is_named(workspace, rank):
    settings = settings_for(workspace) | {"pipeline.stages": 3, "supervisor.timeout": 2}
    _, process, pids = start_endless(workspace, settings, ranks=3)
    os.kill(pids[rank], signal.SIGSTOP)
    assert f"rank {rank}" in workspace.finish(process, 1).stderr


def test_hung_supervisor_is_named(workspace):
    soak = runpy.run_path(ROOT / "scripts/soak")
    settings = settings_for(workspace) | {"supervisor.timeout": 2, "supervisor.stall_timeout": 2}
    _, process, pids = start_endless(workspace, settings | {"checkpoint.every": 0})
    try:
        soak["hang_thread"](pids[0], "actorpp-super")
    except soak["SoakError"] as error:
        pytest.skip(str(error))
    assert "the supervisor on rank 0 has been stuck" in workspace.finish(process, 1).stderr


def test_launch_restarts_up_to_its_bound_and_leaves_nothing(workspace):
    settings = settings_for(workspace) | EVERY_STEP
    run, process, pids = start_launch(workspace, settings, "--max-restarts", 1)
    wait_until(lambda: run.events("checkpoint"), process)
    job = psutil.Process(process.pid).children(recursive=True)
    # Without mpirun, only the launcher can clear up the ranks, one of them stopped.
    os.kill(pids[0], signal.SIGSTOP)
    psutil.Process(process.pid).children()[0].kill()
    pids = await_restart(run, process)
    assert len(run.events("resume")) == 1

    job += psutil.Process(process.pid).children(recursive=True)
    os.kill(pids[1], signal.SIGKILL)
    assert "giving up" in workspace.finish(process, 1).stderr
    assert len(run.events("start")) == 2
    assert [member for member in job if member.is_running()] == []


def test_launch_notices_that_the_only_rank_is_frozen(workspace):
    settings = settings_for(workspace) | {"supervisor.timeout": 1}
    _, process, pids = start_launch(workspace, settings, "--max-restarts", 0, ranks=1)
    os.kill(pids[0], signal.SIGSTOP)
    assert f"process {pids[0]} of the job is frozen" in workspace.finish(process, 1).stderr
    assert not psutil.pid_exists(pids[0])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGUSR1])
def test_launch_passes_a_signal_on_once(workspace, number):
    run, process, _ = start_launch(workspace, settings_for(workspace))
    # A terminal's Ctrl-C goes to all of the launcher's group.
    for member in psutil.Process(process.pid).children(recursive=True):
        assert os.getpgid(member.pid) != os.getpgid(process.pid)
    process.send_signal(number)
    workspace.finish(process, 75)
    assert len(run.events("start")) == 1
    assert checkpoint_steps(run)[-1] == run.steps[-1]["step"]


def test_job_saves_and_ends_if_the_launcher_is_killed(workspace):
    run, process, _ = start_launch(workspace, settings_for(workspace))
    job = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    try:
        wait_until(lambda: run.events("end"))
    finally:
        for member in psutil.wait_procs(job, 5)[1]:
            member.kill()
    assert checkpoint_steps(run)[-1] == run.steps[-1]["step"]


def test_launch_never_repeats_a_finished_or_refused_run(workspace):
    run = workspace.prepare(settings_for(workspace), "a run; with $words")
    launch = ["launch", "-n", 2, run.topology.name]
    workspace.actorpp(*launch, "--set", "optimizer.betas=[0.5, 0.6]", "--", "-genv", "A", "b c")
    assert "betas = [0.5, 0.6]" in (run.dir / "resolved.toml").read_text()
    launch += ["--set", "train.steps=7"]
    assert workspace.actorpp(*launch, status=2).stderr.count("--allow-changes") == 1
    assert "mpirun" in workspace.actorpp(*launch, env={"PATH": "/absent"}, status=2).stderr
    workspace.actorpp(*launch, "--allow-changes")
    assert len(run.events("start")) == 2


def test_short_soak():
    command = [sys.executable, ROOT / "scripts/soak", "--actorpp", ACTORPP, "--failures", "6"]
    soak = subprocess.run([*command, "--time-limit", "120"], capture_output=True, text=True)
    if "ptrace cannot" in soak.stderr:
        pytest.skip(soak.stderr)
    assert soak.returncode == 0, soak.stdout + soak.stderr
