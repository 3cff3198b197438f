"""`actorpp export`, from a checkpoint or a run's folder."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from layouts import layout
from long_runs import settings_for, snapshot


def files_in(folder):
    return {
        path.relative_to(folder): content for path, content in snapshot(folder).items() if content
    }


@pytest.mark.parametrize(
    ("family", "extra"),
    [("t5", {}), ("gpt2", {"model.lora.rank": 2}), ("qwen2", {"checkpoint.every": 0})],
)
def test_export_gives_what_the_run_exported(workspace, family, extra):
    run = workspace.train(settings_for(workspace, family) | layout(2, 2) | extra, ranks=2)
    (workspace.folder / "empty").mkdir()
    for out in ("new/deeper/", "empty"):
        workspace.actorpp("export", run.dir, out)
        exported, expected = files_in(workspace.folder / out), files_in(run.model)
        assert exported.keys() == expected.keys()
        for name in expected:
            if name.name == "actorpp_export.json" and extra.get("model.lora.rank"):
                continue  # it has the checksum of the adapter's config, which names its own folder
            if name.suffix == ".json":
                folder = str((workspace.folder / out).resolve()).encode()
                assert exported[name] == expected[name].replace(bytes(run.model), folder)
            else:
                ours, theirs = load_file(workspace.folder / out / name), load_file(run.model / name)
                np.testing.assert_equal(ours, theirs)


@pytest.mark.parametrize("checkpoint_every", [0, 100])
def test_merging_an_adapter_on_a_tied_head_unties_it(workspace, checkpoint_every):
    settings = settings_for(workspace, "gpt2")
    base = workspace.train(settings, name="base").model
    (base / "generation_config.json").write_text('{"max_length": 7}')
    settings = {key: value for key, value in settings.items() if not key.startswith("model.")}
    settings |= {"model.source": base, "data.tokenizer": "bytes", "model.lora.rank": 2}
    settings |= {"model.lora.targets": ["lm_head"], "checkpoint.every": checkpoint_every}
    run = workspace.train(settings)
    table = load_file(base / "model.safetensors")["transformer.wte.weight"]
    base.rename(workspace.folder / "moved")

    workspace.actorpp("export", run.dir, "merged", "--merge-lora", "--base", "moved")
    merged = workspace.folder / "merged"
    weights = load_file(merged / "model.safetensors")
    adapter = load_file(run.model / "adapter_model.safetensors")
    down, up = (adapter[f"base_model.model.lm_head.lora_{half}.weight"] for half in "AB")
    assert up.any()
    np.testing.assert_allclose(weights["lm_head.weight"], table + 8 * up @ down, atol=1e-7)
    np.testing.assert_equal(weights["transformer.wte.weight"], table)
    assert not json.loads((merged / "config.json").read_text())["tie_word_embeddings"]
    assert (merged / "generation_config.json").read_text() == '{"max_length": 7}'


def test_export_refuses(workspace):
    run = workspace.train(settings_for(workspace))
    before = snapshot(run.dir)
    for arguments, cause in [
        ([run.dir, run.model], "overwrites nothing"),
        ([run.dir, run.topology], "overwrites nothing"),
        (["absent", "out"], "no such folder"),
        (["runs", "out"], "no manifest.json"),
        ([run.dir, "out", "--merge-lora"], "without LoRA"),
    ]:
        assert cause in workspace.actorpp("export", *arguments, status=2).stderr
    assert snapshot(run.dir) == before

    part = run.dir / "checkpoints/step-6/part-00000.safetensors"
    part.write_bytes(part.read_bytes()[:-4] + b"\1\2\3\4")
    assert "checksum" in workspace.actorpp("export", part.parent, "out", status=2).stderr
    assert not (workspace.folder / "out").exists()
