"""Checkpoints move among all the axes, and to Hugging Face, with no converter."""

import json

import pytest
from safetensors.numpy import load_file

from layouts import layout
from long_runs import assert_identical, settings_for

ADAM = {"optimizer.name": "adamw", "optimizer.lr": 0.01, "optimizer.eps": 1e-3}


@pytest.mark.parametrize("model", ["qwen2-pad-tied", "gpt2", "t5-gated"])
def test_save_at_tensor_2_with_zero_3_and_resume_at_4_stages(oracle, workspace, model):
    saving = ADAM | {"checkpoint.every": 1}
    sharded = layout(1, 2, tensor=2, zero=3) | {"train.steps": 1}
    run = workspace.train(oracle.settings(workspace, model, saving | sharded), ranks=4)

    workspace.actorpp("export", run.dir / "checkpoints/step-1", "out")
    exported = load_file(workspace.folder / "out/model.safetensors")
    weights = load_file(run.model / "model.safetensors")
    assert exported.keys() == weights.keys()
    assert all((exported[name] == weights[name]).all() for name in weights)
    parts = [load_file(part) for part in run.dir.glob("checkpoints/step-1/*.safetensors")]
    stored = sum(tensor.size for part in parts for tensor in part.values())
    assert stored == 3 * sum(weight.size for weight in weights.values())

    workspace.train(oracle.settings(workspace, model, saving | layout(4) | {"train.steps": 2}))
    run = oracle.check(workspace, model, saving | layout(2, 2, tensor=3, zero=1, offload="all"))
    assert [event["step"] for event in run.events("resume")] == [1, 2]


@pytest.mark.parametrize(
    ("family", "where", "ranks"),
    [
        ("qwen2", layout(2, 2, tensor=3, sequence_mode="ring", zero=3), 3),
        ("gpt2", layout(2, tensor=2, sequence=2, sequence_mode="ring_attn", zero=2), None),
        ("t5", layout(2, 2, tensor=2, zero=1, offload="optimizer"), 2),
    ],
)
def test_resuming_changes_no_bit(workspace, family, where, ranks):
    settings = settings_for(workspace, family) | where
    workspace.train(settings | {"train.steps": 3}, ranks=ranks)
    run = workspace.train(settings, ranks=ranks)
    assert [event["step"] for event in run.events("resume")] == [3]
    assert_identical(run, workspace.train(settings, name="unbroken", ranks=ranks))


def test_a_checkpoint_states_the_oldest_format_that_can_hold_it(workspace):
    for version, where in [(1, layout(2, 2, zero=3)), (2, layout(tensor=2))]:
        run = workspace.train(settings_for(workspace) | where, name=f"version-{version}")
        manifest = json.loads((run.dir / "checkpoints/step-6/manifest.json").read_text())
        assert manifest["version"] == version
