"""Running again: from a checkpoint, on any layout, and only where it is the same run."""

import json
import shutil

import pytest
from safetensors.numpy import load_file

from layouts import layout
from long_runs import (
    assert_identical,
    assert_resumes_exactly,
    checkpoint_steps,
    settings_for,
    snapshot,
    start_endless,
    wait_until,
)
from program import ROOT, Run

LORA = {"model.lora.rank": 3, "model.lora.dropout": 0.1}
MOMENTUM = {"optimizer.name": "sgd", "optimizer.momentum": 0.9}


def flip_last_byte(file):
    content = bytearray(file.read_bytes())
    content[-1] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize(
    ("family", "extra", "ranks"),
    [
        ("llama", layout(2, 2), 4),
        ("qwen2", layout(2, 3, schedule="zb-h1") | MOMENTUM, 2),
        ("gpt2", layout(2, schedule="interleaved") | LORA, 2),
        ("t5", layout(2, schedule="zbv", recompute=True), None),
    ],
)
def test_stop_at_step_3_of_a_warm_up(workspace, family, extra, ranks):
    settings = settings_for(workspace, family) | extra | {"train.steps": 12}
    workspace.train(settings | {"train.steps": 3}, ranks=ranks)
    run = workspace.train(settings, ranks=ranks)
    assert [event["step"] for event in run.events("resume")] == [3]
    assert [event["step"] for event in run.events("step")] == list(range(1, 13))
    assert_identical(run, workspace.train(settings, name="unbroken", ranks=ranks))


def test_resume_on_other_layouts_sees_the_same_samples(workspace):
    settings = settings_for(workspace, "qwen2") | {"train.steps": 8}
    for steps, where, ranks in [
        (2, layout(2, 2), 4),
        (4, layout(3, 1, layers=[0, 3, 1], schedule="gpipe", chunks=3), 3),
        (6, layout(1, 4), 2),
        (8, layout(2, 1, schedule="zbv"), None),
    ]:
        run = workspace.train(settings | where | {"train.steps": steps}, ranks=ranks)
    unbroken = workspace.train(settings, name="unbroken")
    assert [event["step"] for event in run.events("resume")] == [2, 4, 6]
    for key in ("tokens", "loss", "grad_norm"):
        expected = [event[key] for event in unbroken.steps]
        assert [event[key] for event in run.steps] == pytest.approx(expected, rel=1e-5)


def test_replicas_share_the_writing_and_old_checkpoints_go(workspace):
    settings = settings_for(workspace, "qwen2") | layout(2, 2)
    run = workspace.train(settings | {"checkpoint.every": 2, "train.steps": 5}, ranks=4)
    assert [event["step"] for event in run.events("checkpoint")] == [2, 4, 5]
    assert checkpoint_steps(run) == [4, 5]
    parts = [load_file(part) for part in run.dir.glob("checkpoints/step-5/*.safetensors")]
    sizes = [sum(tensor.size for tensor in part.values()) for part in parts]
    weights = load_file(run.model / "model.safetensors")
    # The weights and Adam's two moments, each element once, tied ones too.
    assert sum(sizes) == 3 * sum(weight.size for weight in weights.values())
    assert len(sizes) == 4 and max(sizes) < sum(sizes) / 2
    names = {key.split("@")[0].split("/")[0] for part in parts for key in part}
    assert names == weights.keys()


def test_damaged_checkpoint_is_named_and_the_one_before_used(workspace):
    settings = settings_for(workspace) | {"checkpoint.every": 3, "optimizer.schedule": "cosine"}
    settings |= {"optimizer.warmup_steps": 2}
    unbroken = workspace.train(settings, name="unbroken", ranks=2)
    shutil.copytree(
        unbroken.dir, workspace.folder / "runs/run", ignore=shutil.ignore_patterns("model")
    )
    flip_last_byte(workspace.folder / "runs/run/checkpoints/step-6/part-00001.safetensors")
    run = workspace.train(settings, ranks=2)
    assert run.outcome.output.count("step-6/part-00001.safetensors") == 1
    assert [event["step"] for event in run.events("resume")] == [3]
    assert_identical(run, unbroken)

    for step in checkpoint_steps(run):
        (run.dir / f"checkpoints/step-{step}/manifest.json").write_text("")
    before = snapshot(run.dir)
    refused = workspace.train(settings, ranks=2, status=2)
    assert "step-3" in refused.outcome.stderr and "step-6" in refused.outcome.stderr
    assert snapshot(run.dir) == before


def test_finished_run_says_so(workspace):
    settings = settings_for(workspace)
    before = snapshot(workspace.train(settings).dir)
    run = workspace.train(settings, ranks=2)
    assert "finished" in run.outcome.output
    assert snapshot(run.dir) == before


def test_changes_are_refused_by_key_unless_allowed(workspace):
    settings = settings_for(workspace)
    before = snapshot(workspace.train(settings).dir)
    settings |= {"train.steps": 8}
    changes = {"optimizer.lr": 0.01, "train.seed": 1, "train.batch_size": 4, "data.shuffle": False}
    for key, value in changes.items():
        run = workspace.train(settings | {key: value}, status=2)
        assert key in run.outcome.stderr and "--allow-changes" in run.outcome.stderr

    data = workspace.folder / settings["data.train"]
    data.write_text("".join(reversed(data.read_text().splitlines(keepends=True))))
    assert "data.train" in workspace.train(settings, ranks=2, status=2).outcome.stderr
    other_model = settings | {"model.config.intermediate_size": 44}
    assert "model" in workspace.train(other_model, "--allow-changes", status=2).outcome.stderr
    assert snapshot(run.dir) == before

    run = workspace.train(settings | changes, "--allow-changes")
    assert [event["step"] for event in run.events("resume")] == [6]
    assert run.steps[-1]["lr"] == pytest.approx(0.01 * 7 / 10)
    # From here on, the changed settings are the run's own.
    workspace.train(settings | changes | {"train.steps": 9})


def test_another_optimizer_starts_its_own_state(workspace):
    settings = settings_for(workspace)
    workspace.train(settings | MOMENTUM)
    run = workspace.train(settings | {"train.steps": 8}, "--allow-changes")
    assert [event["step"] for event in run.steps if not event.get("skipped")] == list(range(1, 9))


def test_a_live_runs_folder_is_refused(workspace):
    run, process, _ = start_endless(workspace, settings_for(workspace))
    assert "live run" in workspace.actorpp("run", run.topology.name, ranks=2, status=2).stderr
    assert len(run.events("start")) == 1
    process.terminate()
    workspace.finish(process, 75)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_every_format_version_still_opens_and_resumes(workspace, version):
    fixture = ROOT / f"tests/store/fixtures/version-{version}"
    shutil.copytree(fixture, workspace.folder, dirs_exist_ok=True)
    run = Run(workspace.folder / "tiny.toml", workspace.folder / "runs/tiny")
    shutil.copytree(workspace.folder / "step-2", run.dir / "checkpoints/step-2")
    workspace.actorpp("export", run.dir / "checkpoints/step-2", "exported")
    workspace.actorpp("run", run.topology.name)
    assert [event["step"] for event in run.events("resume")] == [2]
    expected = json.loads((workspace.folder / "losses.json").read_text())
    assert run.losses == pytest.approx(expected[2:], rel=1e-5)


@pytest.mark.parametrize(
    ("family", "where", "ranks"),
    [
        ("llama", layout(2, 2, layers=[11, 1], schedule="1f1b"), 4),
        ("llama", layout(2, layers=[1, 11], schedule="zb-h1", recompute=True) | LORA, 2),
        ("qwen2", layout(2, layers=[9, 1, 1, 1], schedule="zbv"), 2),
        ("qwen2", layout(2, layers=[1, 11], schedule="auto") | MOMENTUM, None),
        ("gpt2", layout(2, layers=[1, 9, 1, 1], schedule="interleaved"), 2),
        ("gpt2", layout(2, layers=[11, 1], schedule="zb-h2"), 2),
        ("t5", layout(3, layers=[10, 1, 1], schedule="gpipe"), 3),
    ],
)
def test_rebalancing_changes_no_bit(workspace, family, where, ranks):
    blocks = {"gpt2": {"n_layer": 12}, "t5": {"num_layers": 6}}.get(
        family, {"num_hidden_layers": 12}
    )
    settings = settings_for(workspace, family, **blocks) | where | {"pipeline.chunks": 6}
    # The move must come, however noisy the machine, so the run goes on until it has.
    moving = settings | {"supervisor.rebalance": True}
    run, process, _ = start_endless(workspace, moving, ranks=ranks)
    move = wait_until(lambda: run.events("rebalance"), process)[0]
    wait_until(lambda: run.steps[-1]["step"] >= move["step"] + 2, process)
    process.terminate()
    workspace.finish(process, 75)
    assert move["from"] == where["pipeline.layers"] != move["to"]
    assert_resumes_exactly(workspace, settings, run, ranks)
