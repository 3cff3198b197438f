"""Snapshots in memory outlive the ranks, and a host."""

import os
import shutil
import signal
import stat
import subprocess

import pytest

from long_runs import assert_identical, settings_for, start_endless, wait_until
from program import ACTORPP, TINY

ONLY_SNAPSHOTS = {"checkpoint.every": 1000, "checkpoint.snapshot_every": 1}


@pytest.fixture(autouse=True)
def memory(tmp_path, monkeypatch):
    (tmp_path / "memory").mkdir()
    monkeypatch.setenv("ACTORPP_SNAPSHOT_DIR", str(tmp_path / "memory"))
    return tmp_path / "memory"


def parts_in(folder):
    return list(folder.glob("actorpp-*/*/*.record"))


def kill_after_steps(workspace, settings, ranks=2, rank=-1):
    run, process, pids = start_endless(workspace, settings, ranks=ranks)
    wait_until(lambda: len(run.steps) >= 5, process)
    os.kill(pids[rank], signal.SIGKILL)
    workspace.finish(process, None)
    return run


def assert_loses_two_steps_at_most(workspace, settings, run, ranks=2, env=None):
    last = run.steps[-1]["step"]
    settings = settings | {"train.steps": last + 2}
    workspace.train(settings, ranks=ranks, env=env)
    assert last - 2 <= run.events("resume")[-1]["step"] <= last + 1
    calm = settings | {"checkpoint.snapshot_every": 0}
    assert_identical(run, workspace.train(calm, name="unbroken", ranks=ranks))


@pytest.mark.parametrize(
    ("more", "gpus"),
    [
        ({}, 0),
        ({"pipeline.barrier": False, "optimizer.clip_norm": 0}, 0),
        ({"parallel.replicas": 2, "parallel.zero": 3, "parallel.tensor": 2}, 0),
        ({"model.lora.rank": 2, "train.precision": "bf16"}, 0),
        ({"pipeline.barrier": False, "optimizer.clip_norm": 0}, 2),
    ],
)
def test_a_kill_loses_two_steps_at_most(workspace, memory, more, gpus):
    if gpus:
        workspace.use_gpus(gpus)
    settings = settings_for(workspace) | ONLY_SNAPSHOTS | more
    run = kill_after_steps(workspace, settings)
    for folder in (*memory.glob("*"), *memory.glob("*/*")):
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert parts_in(memory)
    assert_loses_two_steps_at_most(workspace, settings, run)
    assert list(memory.glob("*/*")) == []


def test_another_layout_goes_on_from_a_snapshot(workspace):
    settings = settings_for(workspace) | ONLY_SNAPSHOTS
    run = kill_after_steps(workspace, settings | {"parallel.tensor": 2})
    settings["train.steps"] = run.steps[-1]["step"] + 2
    workspace.train(settings | {"pipeline.stages": 1, "parallel.zero": 2}, ranks=3)
    assert run.events("resume")[-1]["step"] >= settings["train.steps"] - 4
    assert run.losses == pytest.approx(workspace.train(settings, name="calm").losses, rel=1e-4)


@pytest.fixture
def hosts(workspace, memory):
    """Ranks with different folders count as being on different hosts."""
    wrapper = workspace.folder / "on-own-host"
    rank = "${PMI_RANK:-$OMPI_COMM_WORLD_RANK}"
    wrapper.write_text(f'#!/bin/sh\nACTORPP_SNAPSHOT_DIR={memory}/{rank} exec {ACTORPP} "$@"\n')
    wrapper.chmod(0o755)
    workspace.program = [wrapper]
    return [memory / "0", memory / "1"]


def test_hosts_may_share_the_folder(workspace, hosts):
    hosts[0].mkdir()
    hosts[1].symlink_to(hosts[0])
    settings = settings_for(workspace) | ONLY_SNAPSHOTS
    assert_loses_two_steps_at_most(workspace, settings, kill_after_steps(workspace, settings))


@pytest.mark.parametrize("lost", [0, 1])
def test_a_host_may_lose_all_of_its_copies(workspace, hosts, lost):
    for host in hosts:
        host.mkdir()
    settings = settings_for(workspace) | ONLY_SNAPSHOTS
    run = kill_after_steps(workspace, settings, rank=lost)
    shutil.rmtree(next(hosts[lost].iterdir()))
    assert_loses_two_steps_at_most(workspace, settings, run)
    assert [parts_in(host) for host in hosts] == [[], []]


def test_stale_snapshots_are_freed(workspace, memory):
    settings = settings_for(workspace) | ONLY_SNAPSHOTS
    run = kill_after_steps(workspace, settings)
    workspace.train(TINY, name="other")
    assert parts_in(memory)  # its run may yet go on
    shutil.rmtree(run.dir)
    workspace.train(TINY, name="next")
    assert list(memory.glob("*/*")) == []


@pytest.mark.parametrize(
    "change", [["--overwrite"], ["--allow-changes", "--set", "optimizer.lr=0.1"]]
)
def test_another_training_does_not_take_them(workspace, memory, change):
    settings = settings_for(workspace) | ONLY_SNAPSHOTS
    run = kill_after_steps(workspace, settings)
    workspace.train(settings, *change, ranks=2)
    assert run.events("resume") == []
    assert parts_in(memory) == []


def test_a_step_whose_line_was_not_written_is_taken_again(workspace, memory):
    settings = settings_for(workspace) | ONLY_SNAPSHOTS | {"checkpoint.snapshot_every": 20}
    run, process, pids = start_endless(workspace, settings)
    wait_until(lambda: len(run.steps) > 41 and 2 <= len(run.steps) % 20 <= 8, process)
    os.kill(pids[0], signal.SIGKILL)
    workspace.finish(process, None)
    newest = max(int(part.name.split("-")[1]) for part in parts_in(memory))
    log = run.dir / "metrics.jsonl"
    log.write_text("".join(log.read_text().splitlines(True)[:newest]))
    workspace.train(settings | {"train.steps": newest + 1}, ranks=2)
    assert [step["step"] for step in run.steps] == [*range(1, newest + 2)]


def test_an_emptied_folder_starts_afresh(workspace):
    settings = settings_for(workspace) | ONLY_SNAPSHOTS
    run = kill_after_steps(workspace, settings)
    subprocess.run("rm -r ./*", shell=True, cwd=run.dir, check=True)
    workspace.train(settings, ranks=2)
    assert [step["step"] for step in run.events("step")] == [1, 2, 3, 4, 5, 6]


def test_going_back_without_them_is_said(workspace, memory):
    settings = settings_for(workspace) | ONLY_SNAPSHOTS
    kill_after_steps(workspace, settings)
    shutil.rmtree(next(memory.iterdir()))
    assert workspace.train(settings, ranks=2).outcome.stderr.count("no whole snapshot") == 1


def test_a_folder_that_others_can_read_is_refused(workspace, memory):
    (memory / f"actorpp-{os.geteuid()}").mkdir(mode=0o755)
    run = workspace.train(TINY | ONLY_SNAPSHOTS, ranks=2, status=2)
    assert run.outcome.stderr.count("ACTORPP_SNAPSHOT_DIR") == 1


def test_check_counts_them(workspace, memory, hosts):
    for host in hosts:
        host.mkdir()
    settings = settings_for(workspace, hidden_size=192, intermediate_size=256) | ONLY_SNAPSHOTS
    run = kill_after_steps(workspace, settings)
    held = sum(file.stat().st_size for file in memory.glob("*/*/*/*") if file.is_file())
    workers = workspace.actorpp("check", run.topology, "-n", 2, "--json").json()["workers"]
    assert sum(each["snapshot_bytes"] for each in workers) == pytest.approx(held, rel=0.05)
