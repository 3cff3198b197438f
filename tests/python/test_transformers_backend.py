"""Models on transformers' own layers. scripts/families tries every family."""

import json
import random
import re
import signal
import time

import pytest
import torch
from safetensors.torch import load_file

actorpp = pytest.importorskip("actorpp")

from oracle import DEFAULTS  # noqa: E402
from program import ROOT  # noqa: E402
from samples import ragged_samples  # noqa: E402
from test_random_layouts import OFFLOADS, draw_layout, draw_sharding  # noqa: E402
from tiny_models import edit_weights  # noqa: E402
from toy_models import load_toy, save_toy, summed_loss, train_unsplit  # noqa: E402
from training import Training, assert_same_training, weights_of  # noqa: E402

SAMPLES = ragged_samples(encoder_decoder=False)
# Each does something else around its blocks.
FAMILIES = {
    "gemma2": "windows, a scaled embedding, soft-capping and a tied head",
    "olmoe": "experts that the hub stores one by one",
    "ernie4_5_moe": "a router's bias",
    "bloom": "a norm in the embedding, and ALiBi",
    "bert": "learned positions, and a head with a bias",
    "bart": "cross-attention that is never used",
    "gemma3n_text": "inputs for each block, and keys that blocks share",
    "zamba2": "a block that several layers share",
    "granitemoehybrid": "state-space blocks, and scaled logits",
}


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toys")
    torch.set_num_threads(1)
    return lambda name: folder / name if (folder / name).exists() else save_toy(name, folder / name)


def settings_for(workspace, source, changes):
    workspace.write_jsonl("train.jsonl", SAMPLES)
    files = {"model.source": source, "data.train": "train.jsonl", "output.dir": "run"}
    return files | DEFAULTS | {"optimizer.lr": 0.01, "train.threads": 1} | changes


def train_here(workspace, settings, **options):
    """In this process, which has paid for the imports."""
    run = workspace.prepare({"pipeline.device": "cpu"} | settings)
    with actorpp.Runtime(run.topology, **options) as runtime:
        runtime.train()
    return run


def check(run, settings):
    unsplit = load_toy(settings["model.source"])
    start = weights_of(unsplit)
    expected = train_unsplit(unsplit, SAMPLES, settings)
    assert_same_training(Training(run.steps, weights_of(load_toy(run.model))), expected, start)
    stored = [
        load_file(each / "model.safetensors") for each in (run.model, settings["model.source"])
    ]
    assert stored[0].keys() == stored[1].keys()


def draw_settings(draw):
    where = draw_layout(draw, 4) | {"parallel.zero": draw.randint(0, 3)}
    return where | draw_sharding(draw, where) | {"parallel.offload": draw.choice(OFFLOADS)}


@pytest.mark.parametrize("family", FAMILIES)
def test_random_layouts_with_a_resume(workspace, toy, family):
    draw = random.Random(family)
    settings = settings_for(workspace, toy(family), {"checkpoint.every": 2})
    train_here(workspace, settings | draw_settings(draw) | {"train.steps": 2})
    run = train_here(workspace, settings | draw_settings(draw))
    assert len(run.events("resume")) == 1
    check(run, settings)


@pytest.mark.parametrize(
    ("family", "gpus", "layout"),
    [
        ("gemma2", 0, {"pipeline.stages": 2, "parallel.replicas": 2, "parallel.zero": 1}),
        ("gemma2", 2, {"pipeline.stages": 2, "pipeline.schedule": "zbv"}),
        ("olmoe", 2, {"parallel.zero": 3, "pipeline.recompute": True}),
        # Its experts come after a parameter of odd size, and grouped_mm needs them aligned.
        ("inkling_text", 2, {"pipeline.stages": 2}),
    ],
)
def test_under_python_m_on_ranks(workspace, toy, family, gpus, layout):
    workspace.use_python()
    if gpus:
        workspace.use_gpus(gpus)
    settings = settings_for(workspace, toy(family), layout)
    check(workspace.train(settings, ranks=2), settings)


def test_launch_starts_python_and_passes_a_signal_on(workspace, toy):
    workspace.use_python()
    changes = {"train.steps": 10**6, "checkpoint.every": 10**6}
    run = workspace.prepare(settings_for(workspace, toy("bloom"), changes))
    process = workspace.start("launch", run.topology, "--no-spare")
    while not run.steps:
        assert process.poll() is None, workspace.finish(process)
        time.sleep(0.05)
    process.send_signal(signal.SIGTERM)
    workspace.finish(process, status=75)
    assert actorpp.checkpoint_step(run.dir) == run.steps[-1]["step"]


def test_moving_blocks_changes_no_bit_with_dropout(workspace, toy):
    changes = {"pipeline.stages": 2, "model.config.hidden_dropout": 0.1, "pipeline.recompute": True}
    settings = settings_for(workspace, toy("bloom"), changes)
    still = train_here(workspace, settings | {"supervisor.rebalance": False})
    moved = train_here(
        workspace,
        settings | {"output.dir": "moved"},
        rebalancer=lambda blocks, step: [[1, 3], [4, 0]][step.step % 2],
    )
    assert len(moved.events("rebalance")) == 2
    assert moved.losses == still.losses
    assert (
        still.losses[0]
        != train_here(
            workspace, settings | {"output.dir": "plain", "model.config.hidden_dropout": 0.0}
        ).losses[0]
    )


@pytest.mark.parametrize("family", ["gemma2", "bloom"])
def test_bf16_follows_fp32(workspace, toy, family):
    changes = {"train.precision": "bf16", "pipeline.stages": 2, "output.dtype": "bfloat16"}
    settings = settings_for(workspace, toy(family), changes | {"optimizer.lr": 0.1})
    run = train_here(workspace, settings | {"output.dtype": "float32"})
    unsplit = load_toy(toy(family))
    start = weights_of(unsplit)
    expected = train_unsplit(unsplit, SAMPLES, settings)
    assert_same_training(Training(run.steps, weights_of(load_toy(run.model))), expected, start, 0.1)


def test_a_new_model_is_the_same_on_any_layout_and_exports_from_a_checkpoint(workspace):
    sizes = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 3, "vocab_size": 259}
    sizes |= {"model_type": "olmoe", "num_attention_heads": 4, "num_experts": 8, "eos_token_id": 2}
    changes = {f"model.config.{key}": value for key, value in sizes.items()}
    settings = settings_for(workspace, None, changes | {"checkpoint.every": 3})
    one = train_here(workspace, settings | {"pipeline.stages": 1})
    sharded = {
        "output.dir": "other",
        "pipeline.stages": 3,
        "parallel.replicas": 2,
        "parallel.zero": 3,
    }
    other = train_here(workspace, settings | sharded)
    assert other.losses == pytest.approx(one.losses, rel=1e-5)
    actorpp.export_weights(other.dir / "checkpoints/step-3", workspace.folder / "out")
    weights = weights_of(load_toy(workspace.folder / "out"))
    torch.testing.assert_close(weights, weights_of(load_toy(one.model)))
    assert weights["model.layers.1.mlp.experts.down_proj"].std() == pytest.approx(0.02, rel=0.1)
    assert weights["model.norm.weight"].mean() == pytest.approx(1, rel=0.01)


def test_evaluation_and_its_predictions(workspace, toy):
    changes = {"data.eval": "train.jsonl", "pipeline.stages": 2, "pipeline.device": "cpu"}
    run = workspace.prepare(settings_for(workspace, toy("gemma2"), changes))
    runtime = actorpp.Runtime(run.topology, inference=True)
    predictions = []
    runtime.on_prediction(predictions.append)
    unsplit = load_toy(toy("gemma2"))
    losses, counts = zip(*(summed_loss(unsplit, each) for each in SAMPLES), strict=True)
    assert runtime.evaluate().loss == pytest.approx(sum(losses).item() / sum(counts), rel=1e-5)
    means = [loss.item() / count for loss, count in zip(losses, counts, strict=True)]
    assert [each.loss for each in predictions] == pytest.approx(means, rel=1e-5)
    with pytest.raises(actorpp.InputError, match="call its generate"):
        runtime.generate([1, 2])


def test_a_large_model_is_planned_without_its_memory(workspace):
    sizes = {"model_type": "mistral", "num_hidden_layers": 8, "hidden_size": 1024, "head_dim": 32}
    stated = {"model": {"config": sizes | {"intermediate_size": 4096}}, "data": {"seq_len": 1024}}
    stated["pipeline"] = {"stages": 2}
    figures = []
    for backend in "native", "transformers":
        options = {"hardware": "h100", "ranks": 2, "overrides": f"model.backend={backend}"}
        figures.append(actorpp.check(stated, **options) | actorpp.simulate(stated, **options))
    assert figures[1]["parameters"] == figures[0]["parameters"]
    assert figures[1]["step_seconds"] == pytest.approx(figures[0]["step_seconds"], rel=0.3)


@pytest.mark.parametrize(
    ("family", "changes", "text"),
    [
        ("bert", {"model.config.is_decoder": False}, "depend on later tokens.*is_decoder = true"),
        ("bert", {"data.seq_len": 129}, "data.seq_len: 129 is more than the model's 128"),
        ("rwkv", {}, "cannot be cut into layers, as its forward changes its own weights"),
        ("bart", {"model.config.decoder_layerdrop": 0.1}, "skips blocks at random"),
        ("bloom", {"model.config.n_layre": 2}, "n_layre: .*did you mean n_layer"),
        ("bloom", {"model.config.n_layer": 5}, "the weights lack transformer.h.4"),
        ("bloom", {"model.config.hidden_size": 64}, "has the shape"),
        ("bloom", {"model.config.n_head": 5}, "transformers cannot build this bloom"),
        ("bloom", {"model.config.model_type": "blom"}, 'did you mean "bloom"'),
        ("bloom", {"model.backend": "native"}, '"bloom" is not built in'),
        ("bloom", {"model.lora.rank": 2}, "model.lora.*is only for the built-in"),
        ("bloom", {"parallel.tensor": 2}, "parallel.tensor: is only for the built-in"),
        ("bloom", {"data.pack": True}, "data.pack: is only for the built-in"),
        ("bloom", {"train.precision": "fp8"}, "train.precision: is only for the built-in"),
    ],
)
def test_refusals(workspace, toy, family, changes, text):
    with pytest.raises(actorpp.InputError, match=text):
        train_here(workspace, settings_for(workspace, toy(family), changes))


def test_a_tied_head_that_is_stored_apart_is_kept(workspace):
    source = save_toy("gemma2", workspace.folder / "source")
    edit_weights(source, lambda weights: weights | {"lm_head.weight": torch.randn(259, 32) / 6})
    settings = settings_for(workspace, source, {})
    run = train_here(workspace, settings)
    assert not json.loads((run.model / "config.json").read_text())["tie_word_embeddings"]
    check(run, settings)


def test_the_manuals_commands(workspace):
    page = (ROOT / "docs/transformers.md").read_text()
    topology, commands = re.findall(r"```(?:toml|sh)\n(.*?)```", page, re.DOTALL)
    (workspace.folder / "olmo.toml").write_text(topology)
    (workspace.folder / "examples").symlink_to(ROOT / "examples")
    workspace.use_python()
    check, run = (line.partition("actorpp ")[2].split() for line in commands.splitlines())
    assert "olmo2, 4 blocks" in workspace.actorpp(*check).stdout
    workspace.actorpp(*run, "--set", "train.steps=4", ranks=4)
    assert load_toy(workspace.folder / "runs/olmo/model").config.model_type == "olmo2"


def test_the_plain_program_names_the_command(workspace, toy):
    for changes in {}, {"model.backend": "transformers"}:
        run = workspace.train(settings_for(workspace, toy("bloom"), changes), ranks=2, status=2)
        assert run.outcome.stderr.count("`python -m actorpp` takes the same command") == 1
