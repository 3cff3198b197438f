"""fp16 and its dynamic loss scale, through the real program."""

import pytest
import torch

from layouts import layout
from long_runs import assert_identical
from program import TINY
from rounding import check_within_rounding, round_gradient, with_rounding
from test_eval import with_eval
from test_generate import generate, greedy
from test_gpu import ADAMW, LORA
from test_precision import FP16
from tiny_models import FP8_T5, LLAMA, RECIPES, Recipe, edit_weights
from training import score

# The model, the ranks and the settings.
LAYOUTS = {
    "stages": ("t5-fp8", 2, layout(2, schedule="zb-h1", chunks=2, recompute=True)),
    "tensor": ("gpt2", None, layout(tensor=2, sequence_mode="split_gather", chunks=1) | LORA),
    "sequence": ("qwen3", None, layout(sequence=2, sequence_mode="ring_attn", chunks=1, zero=1)),
    "zero": ("llama-tied", 2, layout(1, 2, zero=3, offload="all", chunks=1)),
}


@pytest.mark.parametrize("device", ["cpu", "gpu"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_every_update_is_the_oracles_within_rounding(oracle, workspace, name, device):
    model, ranks, settings = LAYOUTS[name]
    if device == "gpu":
        workspace.use_gpus(2)
    run = check_within_rounding(oracle, workspace, model, settings | FP16, ranks=ranks)
    assert [step["loss_scale"] for step in run.steps] == [65536, 65536]
    assert "fused kernel" not in run.outcome.output


@pytest.mark.parametrize("model", ["qwen2", "t5-fp8"])
def test_a_t4_trains_on_libtorchs_operators(oracle, workspace, model):
    workspace.emulate(1, "--capability", 75)
    run = check_within_rounding(oracle, workspace, model, layout(chunks=1) | FP16)
    assert run.outcome.output.count("no fused kernels for compute capability 7.5") == 1


@pytest.mark.skipif(not (torch.version.cuda or "").startswith("13"), reason="another CUDA")
def test_a_v100_is_told_which_libtorch_it_needs(workspace):
    workspace.emulate(1, "--capability", 70)
    refusal = (
        "compute capability 7.0, which CUDA 13 has dropped; build with a LibTorch for CUDA 12.6"
    )
    assert refusal in workspace.train(TINY | FP16, status=2).outcome.stderr


def test_adamw_rounds_its_weights_with_a_checked_kernel(oracle, workspace):
    settings = oracle.settings(workspace, "qwen2", layout(chunks=1) | FP16 | ADAMW)
    on_cpu = workspace.train(settings | {"pipeline.device": "cpu"}, name="cpu")
    workspace.emulate(1)
    working = workspace.train(settings, name="working")
    broken = workspace.train(settings, env={"EMULATED_BROKEN_KERNEL": "AdamW_Half"})
    assert broken.outcome.output.count("the fused kernel for AdamW") == 1
    for run in (working, broken):
        assert run.losses == pytest.approx(on_cpu.losses, rel=1e-3)


def scaled(monkeypatch, name, config, suffix, factor):
    """Names a model in which the weights that end in `suffix` are multiplied by `factor`."""

    def edit(weights):
        return {key: x * factor if key.endswith(suffix) else x for key, x in weights.items()}

    recipe = Recipe(config, after_saving=lambda folder: edit_weights(folder, edit))
    monkeypatch.setitem(RECIPES, name, recipe)
    return name


def under_grad_scaler(model, samples, settings):
    """Each step's loss scale, and the parameters whose gradients have overflowed in it."""
    model = with_rounding(model, FP16 | {"train.loss_scale": 1})
    round_gradient(model.get_input_embeddings(), torch.float16)
    optimizer = torch.optim.SGD(model.parameters(), settings["optimizer.lr"])
    scaler = torch.amp.GradScaler("cpu", init_scale=settings["train.loss_scale"])
    for _ in range(settings["train.steps"]):
        losses, counts, _ = zip(*(score(model, sample) for sample in samples), strict=True)
        optimizer.zero_grad()
        scaler.scale(sum(losses) / sum(counts)).backward()
        spoiled = [key for key, x in model.named_parameters() if not x.grad.isfinite().all()]
        yield scaler.get_scale(), spoiled
        scaler.step(optimizer)
        scaler.update()


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_an_overflow_on_one_stage_skips_all_as_grad_scaler_does(
    oracle, workspace, monkeypatch, device
):
    """The first norm magnifies the gradient of a small embedding, which alone overflows."""
    model = scaled(monkeypatch, "llama-small-embedding", LLAMA, "embed_tokens.weight", 2**-8)
    samples = oracle.samples(model, count=4)
    settings = layout(2, chunks=1) | FP16 | {"train.loss_scale": 2**13, "train.batch_size": 4}
    settings |= {"train.steps": 6, "optimizer.lr": 1e-5, "optimizer.weight_decay": 0.1}
    settings = oracle.settings(workspace, model, settings, samples)
    scales, spoiled = zip(*under_grad_scaler(oracle.load(model), samples, settings), strict=True)
    assert spoiled[0] == spoiled[1] == ["model.embed_tokens.weight"] and not spoiled[-1]

    if device == "gpu":
        workspace.use_gpus(2)
    start = oracle.weights(model)
    run = workspace.train(settings | {"train.steps": 2, "checkpoint.every": 2})
    assert all(x.equal(start[key]) for key, x in oracle.weights(model, run.model).items())
    run = workspace.train(settings | {"checkpoint.every": 6})
    assert len(run.events("resume")) == 1
    assert [step["loss_scale"] for step in run.steps] == list(scales)
    assert [step.get("skipped", False) for step in run.steps] == [bool(x) for x in spoiled]
    assert not any(x.equal(start[key]) for key, x in oracle.weights(model, run.model).items())


def test_a_huge_scale_falls_until_the_run_trains_and_resumes_exactly(oracle, workspace):
    """The overflows must come through the casts to fp8 between the stages."""
    settings = layout(2, chunks=2, tensor=2) | FP16 | ADAMW | {"fp8.communication": True}
    settings |= {"train.loss_scale": 2**40, "train.steps": 30, "train.threads": 1}
    settings = oracle.settings(workspace, "qwen2", settings | {"checkpoint.every": 100})
    unbroken = workspace.train(settings, name="unbroken")
    skipped = [step.get("skipped", False) for step in unbroken.steps]
    assert all(skipped[:18]) and not skipped[-1]
    assert [step["loss_scale"] for step in unbroken.steps] == [
        2 ** (40 - sum(skipped[:index])) for index in range(30)
    ]
    for steps in (10, 27, 30):
        run = workspace.train(settings | {"train.steps": steps})
    assert_identical(run, unbroken)


def test_activations_beyond_the_range_stop_the_run_with_advice(oracle, workspace, monkeypatch):
    """As in some pretrained T5s, the output of `wo` passes 65504."""
    model = scaled(monkeypatch, "t5-large-wo", FP8_T5, "wo.weight", 1e5)
    settings = oracle.settings(workspace, model, layout(2) | {"train.steps": 30})
    advice = 'A model whose activations pass 65504 needs train.precision = "bf16"'
    assert advice in workspace.train(settings | FP16, status=1).outcome.stderr
    cured = workspace.train(settings | {"train.precision": "bf16", "train.steps": 2}, name="bf16")
    assert not any(step.get("skipped") for step in cured.steps)


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_evaluation_generation_and_export(oracle, workspace, device):
    if device == "gpu":
        workspace.use_gpus(2)
    settings = layout(2) | FP16 | {"train.steps": 1, "checkpoint.every": 1}
    settings, samples = with_eval(oracle, workspace, "qwen2", settings)
    run = workspace.train(settings)
    workspace.actorpp("export", run.dir / "checkpoints/step-1", "exported")
    trained = oracle.load("qwen2", workspace.folder / "exported")
    assert not any(x.equal(x.half().float()) for x in trained.parameters())
    loss = workspace.actorpp("eval", run.topology, "--json").json()["loss"]
    assert loss == pytest.approx(oracle.evaluate(trained, samples)["loss"], rel=2**-11)
    assert generate(workspace, run)["token_ids"] == greedy(trained)
