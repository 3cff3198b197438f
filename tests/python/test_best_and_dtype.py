"""The best checkpoint, stopping early, and the type of an export."""

import json
import shutil

import pytest
from safetensors.torch import load_file

from layouts import layout
from program import TINY


def overfitting(workspace):
    """The evaluation's loss falls while the letters are learnt, and rises with their order."""
    train = workspace.write_jsonl("train.jsonl", [{"text": "abcd" * 4}])
    held = workspace.write_jsonl("held.jsonl", [{"text": "adcb" * 4}])
    settings = TINY | layout(2) | {"data.train": train, "data.eval": held, "optimizer.lr": 0.02}
    settings |= {"train.steps": 60, "train.batch_size": 2, "train.eval_every": 2}
    return settings | {"checkpoint.every": 5, "checkpoint.keep": 1, "checkpoint.keep_best": True}


def losses_of(run):
    return {event["step"]: event["loss"] for event in run.events("eval")}


@pytest.mark.parametrize("gpus", [0, 2])
def test_a_run_stops_after_its_patience_and_keeps_its_best(workspace, gpus):
    if gpus:
        workspace.use_gpus(gpus)
    settings = overfitting(workspace) | {"train.patience": 3}
    run = workspace.train(settings, ranks=2)
    losses = losses_of(run)
    best = min(losses, key=losses.get)
    assert best > 2 and max(losses) == best + 6 == run.steps[-1]["step"]
    assert run.events("end")[0]["stopped_early"] and (run.model / "config.json").exists()
    kept = {path.name for path in (run.dir / "checkpoints").iterdir()}
    assert kept == {"best", f"step-{best}", f"step-{best + 6}"}
    evaluated = workspace.actorpp("eval", run.dir / "checkpoints/best", "--json").json()
    assert (evaluated["step"], evaluated["loss"]) == (best, pytest.approx(losses[best], rel=1e-5))
    assert "raise train.patience" in workspace.train(settings, ranks=2).outcome.stdout


def test_the_best_and_the_patience_survive_a_resume(workspace):
    settings = overfitting(workspace) | {"train.patience": 3}
    whole = workspace.train(settings, name="whole")
    workspace.train(settings | {"train.steps": whole.steps[-1]["step"] - 2})
    run = workspace.train(settings)
    assert run.losses == whole.losses and losses_of(run) == losses_of(whole)
    links = [(each.dir / "checkpoints/best").readlink() for each in (run, whole)]
    assert links[0] == links[1]
    run = workspace.train(
        settings | {"checkpoint.keep_best": False, "train.steps": 1}, "--overwrite"
    )
    assert [path.name for path in (run.dir / "checkpoints").iterdir()] == ["step-1"]


def test_the_best_is_not_lost_to_other_samples_or_to_a_copy(workspace):
    settings = overfitting(workspace)
    run = workspace.train(settings | {"train.steps": 4})
    other = {"data.eval": workspace.write_jsonl("other.jsonl", [{"text": "dcba"}])}
    assert "would be deleted" in workspace.train(settings | other, status=2).outcome.stderr
    best = run.dir / "checkpoints/best"
    saved = best.resolve()
    best.unlink()
    shutil.copytree(saved, best)
    assert "is not a link" in workspace.train(settings, status=2).outcome.stderr


def test_the_best_needs_an_evaluation(workspace):
    run = workspace.train(TINY | {"checkpoint.keep_best": True}, status=2)
    assert "data.eval_fraction" in run.outcome.stderr
    assert "data.eval_fraction" in workspace.actorpp("check", run.topology, status=2).stderr


@pytest.mark.parametrize("adapter", [{}, {"model.lora.rank": 2}], ids=["whole", "lora"])
def test_the_type_of_an_export(oracle, workspace, adapter):
    import torch

    from tiny_models import edit_config

    shutil.copytree(oracle.folder("deepseek"), base := workspace.folder / "base")
    edit_config(base, lambda config: config.update(dtype="bfloat16"))
    settings = adapter | layout(2, 2, zero=1) | {"model.source": base, "output.dtype": "source"}
    run = workspace.train(
        oracle.settings(workspace, "deepseek", settings | {"checkpoint.every": 3})
    )
    for dtype in "float32", "Float16":
        workspace.actorpp("export", run.dir, dtype, "--dtype", dtype)
    file = "adapter_model.safetensors" if adapter else "model.safetensors"
    exact = load_file(workspace.folder / "float32" / file)
    for folder, dtype in (run.model, torch.bfloat16), (workspace.folder / "Float16", torch.float16):
        weights = load_file(folder / file)
        assert weights.keys() == exact.keys()
        for name, weight in weights.items():
            wanted = exact[name] if name.endswith("correction_bias") else exact[name].to(dtype)
            assert weight.dtype == wanted.dtype and weight.equal(wanted), name
        if not adapter:
            assert f"torch.{json.loads((folder / 'config.json').read_text())['dtype']}" == str(
                dtype
            )
        oracle.load("deepseek", folder)
    assert "is finished" in workspace.actorpp("run", run.topology).stdout
    assert (
        "--dtype: must be"
        in workspace.actorpp("export", run.dir, "x", "--dtype", "int8", status=2).stderr
    )
