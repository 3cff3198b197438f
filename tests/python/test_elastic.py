"""`launch` restarts on spare ranks, and follows hosts that go and return."""

import os
import signal

import psutil
import pytest

from long_runs import settings_for, start_endless, wait_until
from program import MPIRUN

# Stands in for a cluster: it runs all ranks here, and fails if a listed host has a file in down/.
# It always loses the race that MPICH's sometimes does, between a probe and the end of its input.
FAKE_MPIRUN = """#!/bin/sh
if [ "$1" = -host ]; then
  for host in $(echo "$2" | tr , ' '); do [ -e "down/${host%%:*}" ] && exit 1; done
  shift 2
fi
case "$*" in *" true") timeout 0.1 cat && exit 141 ;; esac
exec REAL "$@"
"""


def spare_ranks(launcher):
    members = psutil.Process(launcher.pid).children(recursive=True)
    return {
        each.pid for each in members if each.name() == "actorpp" and "--spare" in each.cmdline()
    }


def await_start_on(ranks, run, launcher):
    starts = len(run.events("start"))
    wait_until(lambda: len(run.events("start")) > starts, launcher)
    steps = len(run.events("step"))
    wait_until(lambda: len(run.events("step")) > steps + 2, launcher)
    pids = run.events("start")[-1]["pids"]
    assert len(pids) == ranks
    return pids


def test_spare_ranks_take_over(workspace):
    run, launcher, pids = start_endless(
        workspace, settings_for(workspace), "launch", "-n", 2, ranks=None
    )
    wait_until(lambda: len(spare_ranks(launcher)) == 2, launcher)
    spares = spare_ranks(launcher)
    os.kill(pids[1], signal.SIGKILL)
    assert set(await_start_on(2, run, launcher)) == spares
    wait_until(lambda: len(spare_ranks(launcher)) == 4, launcher)
    members = psutil.Process(launcher.pid).children(recursive=True)
    launcher.terminate()
    workspace.finish(launcher, 75)
    assert [each for each in members if each.is_running()] == []


@pytest.fixture
def down(workspace, monkeypatch):
    for name in ("bin", "down"):
        (workspace.folder / name).mkdir()
    (workspace.folder / "bin/mpirun").write_text(FAKE_MPIRUN.replace("REAL", MPIRUN))
    (workspace.folder / "bin/mpirun").chmod(0o755)
    monkeypatch.setenv("PATH", f"{workspace.folder / 'bin'}:{os.environ['PATH']}")
    return workspace.folder / "down"


def test_the_job_shrinks_and_grows_with_the_same_training(workspace, down):
    settings = settings_for(workspace) | {"checkpoint.snapshot_every": 1}
    run = workspace.prepare(settings | {"train.steps": 10**6})
    hosts = ["--", "-hosts", "a:2,b:1,c:1"]
    launcher = workspace.start("launch", "-n", 4, "--min-ranks", 2, run.topology.name, *hosts)
    pids = await_start_on(4, run, launcher)
    (down / "b").touch()
    os.kill(pids[2], signal.SIGKILL)
    await_start_on(3, run, launcher)
    (down / "b").unlink()
    await_start_on(4, run, launcher)
    launcher.terminate()
    assert "going on with 3 of 4 ranks" in workspace.finish(launcher, 75).stderr

    calm = workspace.train(settings | {"train.steps": run.steps[-1]["step"]}, name="calm")
    assert [step["tokens"] for step in run.steps] == [step["tokens"] for step in calm.steps]
    first_shrunk = run.events("resume")[0]["step"]
    both = [each.losses[first_shrunk : first_shrunk + 3] for each in (run, calm)]
    assert both[0] == pytest.approx(both[1], rel=1e-4)


def test_a_host_file_may_be_rewritten_meanwhile(workspace, down):
    run = workspace.prepare(settings_for(workspace) | {"train.steps": 10**6})
    hosts = workspace.folder / "hosts"
    hosts.write_text("a:1\r\n# a comment\r\nb slots=1\r\n")
    (down / "b").touch()
    launch = ["launch", "-n", 2, "--min-ranks", 1, run.topology.name, "--", "-f", hosts]
    launcher = workspace.start(*launch)
    await_start_on(1, run, launcher)
    hosts.write_text("")
    wait_until(lambda: "any hosts" in (workspace.folder / "process-0.err").read_text(), launcher)
    hosts.write_text("a\nc\n")
    await_start_on(2, run, launcher)
    launcher.terminate()
    workspace.finish(launcher, 75)


def test_too_few_hosts_end_the_launch(workspace, down):
    run = workspace.prepare(settings_for(workspace))
    (down / "a").touch()
    launch = ["launch", "-n", 3, "--max-restarts", 1, run.topology.name]
    outcome = workspace.actorpp(*launch, "--min-ranks", 2, "--", "-hosts", "a:2,b:1", status=1)
    assert "--min-ranks" in outcome.stderr
    assert "lower it" in workspace.actorpp(*launch, "--min-ranks", 4, status=2).stderr
