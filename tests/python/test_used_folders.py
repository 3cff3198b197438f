"""A run's folder stays true to its weights: after a change of settings, a move or a copy."""

import shutil

import pytest

from layouts import AS_EVAL_RUNS
from long_runs import settings_for, snapshot
from program import Workspace

NO_CHECKPOINTS = {"checkpoint.every": 0}
LORA = {"model.lora.rank": 2}


def weights_in(folder):
    return (folder / "model.safetensors").read_bytes()


def test_an_earlier_steps_model_is_exported_again(workspace):
    settings = settings_for(workspace) | {"pipeline.stages": 1}
    stale = weights_in(workspace.train(settings).model)
    settings |= {"train.steps": 8}
    workspace.train(settings | {"output.export": False})
    run = workspace.train(settings)
    workspace.actorpp("export", run.dir / "checkpoints/step-8", "expected")
    assert weights_in(run.model) == weights_in(workspace.folder / "expected") != stale
    assert "is finished" in workspace.train(settings).outcome.stdout


def test_a_model_newer_than_the_checkpoint_is_kept(workspace):
    settings = settings_for(workspace)
    workspace.train(settings)
    before = snapshot(workspace.train(settings | NO_CHECKPOINTS | {"train.steps": 10}).dir)
    run = workspace.train(settings | {"train.steps": 8})
    assert "finished, at step 10" in run.outcome.stdout
    assert snapshot(run.dir) == before


def test_a_finished_run_makes_its_lost_last_checkpoint_again(workspace):
    settings = settings_for(workspace) | {"checkpoint.every": 3}
    last = workspace.train(settings).dir / "checkpoints/step-6"
    shutil.rmtree(last)
    assert [event["step"] for event in workspace.train(settings).events("resume")] == [3]
    assert last.exists()


def test_damaged_metrics_do_not_stop_a_resume(workspace):
    settings = settings_for(workspace)
    metrics = workspace.train(settings).dir / "metrics.jsonl"
    metrics.write_bytes(b"\0\0\0\n" + metrics.read_bytes())
    run = workspace.train(settings | {"train.steps": 7})
    assert (run.dir / "checkpoints/step-7").exists()


def test_eval_of_an_exported_model_knows_its_run(workspace):
    settings = settings_for(workspace) | NO_CHECKPOINTS | AS_EVAL_RUNS
    run = workspace.train(settings | {"data.eval": settings["data.train"]})
    assert [workspace.actorpp("eval", run.topology, "--json").json()] == run.events("eval")
    for key in ("model.config.rope_theta", "model.lora.rank"):
        error = workspace.actorpp("eval", run.topology, "--set", f"{key}=5", status=2).stderr
        assert "another model's run" in error


@pytest.mark.parametrize("carry", [shutil.move, shutil.copytree])
def test_a_project_goes_on_where_it_is_taken(tmp_path, carry):
    (tmp_path / "old").mkdir()
    old, new = Workspace(tmp_path / "old"), Workspace(tmp_path / "new")
    settings = settings_for(old)
    old.train(settings, name="base")
    settings = {key: value for key, value in settings.items() if not key.startswith("model.")}
    settings |= {"model.source": "runs/base/model"}
    old.train(settings)
    old.train(settings | LORA | NO_CHECKPOINTS, name="lora")
    carry(old.folder, new.folder)

    settings |= {"train.steps": 7}
    shutil.copytree(new.folder / "runs/base/model", new.folder / "other")
    assert (
        "model.source" in new.train(settings | {"model.source": "other"}, status=2).outcome.stderr
    )
    assert [event["step"] for event in new.train(settings).events("resume")] == [6]
    adapter = new.train(settings | LORA | NO_CHECKPOINTS | {"train.steps": 6}, name="lora")
    assert "is finished" in adapter.outcome.stdout
    new.actorpp("export", adapter.dir, "merged", "--merge-lora")
    assert (new.folder / "merged/model.safetensors").exists()
