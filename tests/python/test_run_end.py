"""The end of a run loses no step and none of the user's files, whatever fails."""

import itertools
import json
import os
import resource
import shutil
import subprocess

import pytest

from layouts import AS_EVAL_RUNS
from long_runs import assert_identical, checkpoint_steps, settings_for, snapshot
from program import ACTORPP, NO_GPU, ROOT

FAULTS = {"LD_PRELOAD": str(ROOT / "build/tests/store/libfile-faults.so")}
USERS_FILES = {"README.md": "card", ".git/refs/heads/main": "abc", "samples/one.txt": "text"}


def add_users_files(folder):
    for name, text in USERS_FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def has_users_files(folder):
    return all((folder / name).read_text() == text for name, text in USERS_FILES.items())


def weights_in(folder):
    return (folder / "model.safetensors").read_bytes()


@pytest.fixture
def settings(workspace):
    one_worker = {"pipeline.stages": 1, "checkpoint.every": 2, "train.steps": 2}
    return settings_for(workspace) | one_worker | {"checkpoint.keep": 1}


@pytest.mark.parametrize(("fault", "nfs"), [("fail", ""), ("kill", "1")])
def test_a_fault_at_every_write(workspace, settings, fault, nfs):
    run = workspace.train(settings)
    add_users_files(run.model)
    old = weights_in(run.model)
    start = shutil.copytree(run.dir, workspace.folder / "start")
    settings |= {"train.steps": 3}
    new = weights_in(workspace.train(settings).model)
    env = FAULTS | {"FAULT": fault, "FAULT_NFS": nfs, "FAULT_FOLDER": str(run.dir)}
    places = []
    for call in itertools.count(1):
        shutil.rmtree(run.dir)
        shutil.copytree(start, run.dir)
        outcome = workspace.train(settings, env=env | {"FAULT_AT": str(call)}, status=None).outcome
        if "injected" not in outcome.stderr:
            break
        print(outcome.stderr)
        places.append(outcome.stderr.partition("injected a fault at ")[2].split()[0])
        # Between two renames on NFS, the old folder is under a hidden name.
        model = run.model if run.model.exists() else run.dir / "..model.partial.partial"
        assert has_users_files(model)
        assert weights_in(model) in ([new] if outcome.status == 0 else [old, new])
        if "model" in places[-1].removeprefix(str(run.dir)) or weights_in(model) == new:
            assert checkpoint_steps(run)[-1] == 3
        if fault == "fail":
            assert outcome.status in (0, 1) and not (run.dir / ".model.partial").exists()

        workspace.train(settings)
        assert weights_in(run.model) == new and has_users_files(run.model)
        assert checkpoint_steps(run)[-1] == 3 and run.events("end")[-1]["step"] == 3
    names = {place.rpartition("/")[2] for place in places}
    assert {"part-00000.safetensors", "step-3", "model.safetensors", "README.md", "model"} <= names


def test_an_export_that_is_too_large_costs_no_step(workspace):
    settings = settings_for(workspace, vocab_size=90_000) | {
        "optimizer.name": "sgd",
        "train.steps": 1,
    }
    run = workspace.prepare(settings)

    def limited(*arguments):
        def limit():
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000_000, 20_000_000))

        command = [ACTORPP, *arguments]
        done = subprocess.run(
            command,
            cwd=workspace.folder,
            env=os.environ | NO_GPU,
            preexec_fn=limit,
            capture_output=True,
        )
        assert done.returncode == 1 and b"File too large" in done.stderr

    limited("run", run.topology)
    assert checkpoint_steps(run) == [1]
    limited("export", run.dir, "out")
    assert not [*run.dir.glob(".*"), *workspace.folder.glob("*out*/")]
    assert weights_in(workspace.train(settings).model)
    assert len(run.events("step")) == 1


def test_files_that_would_clash_with_an_export_are_set_aside(workspace, settings):
    run = workspace.train(settings)
    target = run.model.rename(workspace.folder / "on-another-disk")
    run.model.symlink_to(target)
    edited = {"config.json": '{"edited": 1}', "chat_template.jinja": "mine"}
    for name, text in edited.items():
        (run.model / name).write_text(text)
    said = workspace.train(settings | {"train.steps": 3}).outcome.stderr
    assert run.model.is_symlink() and "before-step-3" in said
    assert {file.name: file.read_text() for file in (target / "before-step-3").iterdir()} == edited
    assert "edited" not in (run.model / "config.json").read_text()
    assert not (run.model / "chat_template.jinja").exists()


@pytest.mark.parametrize("name", ["report.html", "profile.json", "resolved.toml"])
def test_a_users_file_in_a_new_runs_folder_is_not_replaced(workspace, settings, name):
    file = workspace.folder / "runs/run" / name
    file.parent.mkdir(parents=True)
    file.write_text("mine")
    assert name in workspace.train(settings, "--overwrite", status=2).outcome.stderr
    assert snapshot(file.parent) == {file: b"mine"}


def test_overwrite_removes_only_what_the_run_wrote(workspace, settings):
    settings |= {"output.tensorboard": True, "output.trace": True}
    run = workspace.train(settings | {"train.steps": 4})
    for folder in (run.dir, run.model, run.dir / "checkpoints/step-4"):
        add_users_files(folder)
    settings |= {"optimizer.lr": 0.1}
    assert "--overwrite" in workspace.train(settings, status=2).outcome.stderr
    assert "train nothing" in workspace.train(settings, "--allow-changes").outcome.stdout
    before = snapshot(run.dir)
    own = {key: value for key, value in settings.items() if not key.startswith("model.")}
    workspace.train(own | {"model.source": run.model}, "--overwrite", status=2)
    workspace.train(settings | {"data.train": "absent.txt"}, "--overwrite", status=2)
    assert snapshot(run.dir) == before

    workspace.train(settings, "--overwrite")
    assert weights_in(run.model) == weights_in(workspace.train(settings, name="fresh").model)
    assert [event["step"] for event in run.events("step")] == [1, 2] and checkpoint_steps(run) == [
        2
    ]
    assert len([*run.dir.glob("tensorboard/*"), *run.dir.glob("trace*")]) == 2
    assert all(map(has_users_files, [run.dir, run.model, run.dir / "checkpoints/files-of-step-4"]))


def test_allowed_changes_are_logged(workspace, settings):
    workspace.train(settings)
    run = workspace.train(settings | {"optimizer.lr": 0.5, "train.steps": 3}, "--allow-changes")
    change = {"event": "change", "step": 2, "key": "optimizer.lr", "from": "0.003", "to": "0.5"}
    assert run.events("change") == [change]
    assert "optimizer.lr changes from 0.003 to 0.5" in run.outcome.stderr


def test_finished_means_that_the_model_is_whole_and_that_steps(workspace, settings):
    settings |= {"train.steps": 6, "checkpoint.keep": 2}
    run = workspace.train(settings)
    whole = weights_in(run.model)
    for name, size in [("model.safetensors", 1000), ("config.json", 20)]:
        with open(run.model / name, "r+") as file:
            file.truncate(size)
        assert "is finished" not in workspace.train(settings).outcome.stdout
        assert weights_in(run.model) == whole and json.loads(
            (run.model / "config.json").read_text()
        )
    shutil.rmtree(run.dir / "checkpoints/step-6")
    assert "finished, at step 6" in workspace.train(settings | {"train.steps": 4}).outcome.stdout
    shutil.rmtree(run.dir / "checkpoints")
    shutil.rmtree(run.model)
    assert "no whole model/" in workspace.train(settings, status=2).outcome.stderr


def test_a_whole_model_outlasts_damage_to_the_rest(workspace, settings):
    settings |= {"data.eval": settings["data.train"]} | AS_EVAL_RUNS
    run = workspace.train(settings)
    resolved = run.dir / "resolved.toml"
    resolved.write_text(resolved.read_text()[:95])
    settings |= {"train.steps": 3}
    assert [event["step"] for event in workspace.train(settings).events("resume")] == [2]
    (run.dir / "checkpoints/step-3/manifest.json").write_text("")
    workspace.actorpp("export", run.dir, "out")
    assert (workspace.folder / "out/config.json").exists()
    assert workspace.actorpp("eval", run.topology, "--json").json() == run.events("eval")[-1]
    assert "whole at step 3" in workspace.train(settings, status=2).outcome.stderr


@pytest.mark.parametrize(("steps", "every"), [(3, 100), (12, 100), (1000, 1)])
def test_a_diverged_run_replaces_nothing(workspace, settings, steps, every):
    run = workspace.train(settings)
    before = snapshot(run.model) | snapshot(run.dir / "checkpoints")
    wild = settings | {"optimizer.lr": 1e30, "train.steps": steps, "checkpoint.every": every}
    assert "diverged" in workspace.train(wild, "--allow-changes", status=1).outcome.stderr
    assert snapshot(run.model) | snapshot(run.dir / "checkpoints") == before


@pytest.mark.parametrize("exists", [False, True])
def test_of_racing_exports_one_wins(workspace, settings, exists):
    run = workspace.train(settings)
    out = workspace.folder / "out"
    for _ in range(3):
        shutil.rmtree(out, ignore_errors=True)
        if exists:
            out.mkdir()
        racers = [workspace.start("export", run.dir, out) for _ in range(3)]
        assert sorted(workspace.finish(racer, None).status for racer in racers) == [0, 2, 2]
        assert {file.name for file in out.iterdir()} == {file.name for file in run.model.iterdir()}
        assert not list(workspace.folder.glob(".*"))


def test_nfs_ends_no_run_and_damages_no_checkpoint(workspace, settings):
    run = workspace.train(settings)
    for folder in (run.model, run.dir / "checkpoints/step-2"):
        (folder / ".nfs0001").write_text("open elsewhere")
    env = FAULTS | {"FAULT_NFS": "1", "FAULT_STALE": "part-00000", "FAULT_STALE_READS": "2"}
    for steps in (4, 6):
        said = workspace.train(settings | {"train.steps": steps}, env=env).outcome.stderr
        assert "cannot delete" in said and "damaged" not in said
        assert checkpoint_steps(run) == [steps]
    assert [event["step"] for event in run.events("resume")] == [2, 4]

    before = snapshot(run.dir)
    settings |= {"train.steps": 7}
    stale = workspace.train(settings, env=env | {"FAULT_STALE_READS": "1000"}, status=1)
    assert "Stale file handle" in stale.outcome.stderr and snapshot(run.dir) == before
    assert not list(workspace.train(settings).dir.rglob(".*"))


def test_a_stale_write_is_tried_again(workspace):
    settings = settings_for(workspace) | {"train.steps": 2, "checkpoint.every": 1}
    settings |= {"output.trace": [1, 2], "output.tensorboard": True}
    env = FAULTS | {"FAULT_STALE": "/stale/", "FAULT_STALE_READS": "0", "FAULT_STALE_WRITES": "1"}
    stale = workspace.train(settings | {"output.dir": "stale"}, name="stale", env=env)
    assert "stale" in stale.dir.parts
    assert_identical(stale, workspace.train(settings))
    assert json.loads((stale.dir / "trace.json").read_text())["traceEvents"]


def test_other_programs_files_outlive_every_command(workspace):
    run = workspace.train(settings_for(workspace) | {"train.steps": 1})
    names = ["trace.json", "tensorboard/events.out.tfevents.1.trl", "notes.toml"]
    mine = [run.dir / name for name in names]
    for file in mine:
        file.parent.mkdir(exist_ok=True)
        file.write_text("mine")
    workspace.actorpp("run", run.topology, "--overwrite")
    mine.append(run.dir / "report.html")
    mine[-1].write_text("mine")
    workspace.actorpp("report", run.dir, status=2)
    workspace.actorpp("plan", run.topology, "-n", 1, "-o", mine[2], status=2)
    workspace.actorpp("simulate", run.topology, "--trace", mine[0], status=2)
    assert [file.read_text() for file in mine] == ["mine"] * 4
    for _ in range(2):
        workspace.actorpp("simulate", run.topology, "--trace", "ours.json")
