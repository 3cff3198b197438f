"""bf16, fp8 and fp8.communication, through the real program."""

import math
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from layouts import WITHOUT_NCCL, layout
from long_runs import (
    assert_identical,
    assert_resumes_exactly,
    settings_for,
    start_endless,
    wait_until,
)
from program import ROOT, TINY
from rounding import with_rounding
from samples import POISON_TOKEN
from tiny_models import FP8_MODELS
from training import train, weights_of

BF16 = {"train.precision": "bf16"}
FP16 = {"train.precision": "fp16"}
FP8 = {"train.precision": "fp8"}
CURRENT = FP8 | {"fp8.recipe": "current"}
BLOCKWISE = FP8 | {"fp8.recipe": "blockwise"}
RECIPES = {"bf16": BF16, "delayed": FP8, "current": CURRENT, "blockwise": BLOCKWISE}
FP8_WIDTHS = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}


def histories(run, step):
    """Each linear's amax history in a checkpoint, put together from the replicas' slices."""
    slices = {}
    for part in (run.dir / f"checkpoints/step-{step}").glob("*.safetensors"):
        for key, tensor in load_file(part).items():
            name, _, first = key.partition("@")
            if "amax_history" in name:
                slices.setdefault(name, {})[int(first or 0)] = tensor.flatten()
    return {
        name: torch.cat([parts[first] for first in sorted(parts)]).view(2, -1)
        for name, parts in slices.items()
    }


def update_of(weights, start):
    return torch.cat([(weights[name] - start[name]).flatten() for name in start])


@pytest.mark.parametrize(
    ("model", "lora"), [*((model, {}) for model in FP8_MODELS), ("t5-fp8", {"model.lora.rank": 2})]
)
def test_as_close_to_the_fp32_oracle_as_rounding_allows(oracle, workspace, model, lora):
    """The first step has a rate of 0, and only gives delayed scaling a history."""
    settings = layout(2, chunks=3) | lora | {"train.steps": 2, "optimizer.warmup_steps": 1}
    settings = oracle.settings(workspace, model, settings)
    adapter = workspace.train(settings | {"train.steps": 1}, name="start").model if lora else None

    def reference(change):
        unsplit = change(oracle.load(model, adapter))
        start = weights_of(unsplit)
        training = train(unsplit, oracle.samples(model), settings)
        return training, update_of(training.weights, start), start

    exact, update, start = reference(lambda unsplit: unsplit)
    for fp8, names in [(False, ["bf16"]), (True, ["delayed", "current"])]:
        expected_error = (
            reference(partial(with_rounding, settings=RECIPES[names[0]]))[1] - update
        ).norm()
        assert 2 * expected_error < update.norm(), "no update at all would pass"
        for name in names:
            run = workspace.train(settings | RECIPES[name], name=name)
            assert "In bf16" not in run.outcome.stdout
            assert run.losses[1] == pytest.approx(
                exact.steps[1]["loss"], rel=0.01 if fp8 else 0.002
            )
            error = (update_of(oracle.weights(model, run.model), start) - update).norm()
            # The lower limit shows that the run really was in its precision.
            assert 0.5 < error / expected_error < 2, name


@pytest.mark.parametrize(
    ("model", "precision"),
    [
        ("gpt2-fp8", "bf16"),
        ("t5-fp8", "delayed"),
        ("llama-fp8", "current"),
        ("qwen2-fp8", "blockwise"),
    ],
)
def test_splits_schedules_and_recomputing_change_no_bit(oracle, workspace, model, precision):
    def run_as(name, where, ranks):
        settings = where | RECIPES[precision] | {"train.threads": 1, "train.steps": 4}
        settings |= WITHOUT_NCCL
        return workspace.train(oracle.settings(workspace, model, settings), name=name, ranks=ranks)

    whole = run_as("whole", layout(1, 2, chunks=6), None)
    split = run_as("split", layout(2, 2, chunks=6, schedule="zbv", recompute=True), 2)
    assert split.losses == whole.losses
    ours, theirs = oracle.weights(model, split.model), oracle.weights(model, whole.model)
    assert [name for name in ours if not ours[name].equal(theirs[name])] == []


def test_statistics_of_uneven_stages_are_those_of_one_worker(oracle, workspace):
    """1 and 3 blocks on two stages with two replicas. At a rate of 0 no rounding builds up."""

    def run_as(name, where, ranks):
        settings = where | FP8 | {"optimizer.lr": 0, "checkpoint.every": 3}
        settings = oracle.settings(workspace, "llama-fp8", settings)
        return workspace.train(settings, name=name, ranks=ranks)

    alone = run_as("alone", layout(1, 1, chunks=2), None)
    spread = run_as("spread", layout(2, 2, chunks=1, layers=[1, 3]), 4)
    assert spread.losses == pytest.approx(alone.losses, rel=1e-9)
    ours, theirs = histories(spread, 3), histories(alone, 3)
    assert len(ours) == 4 * 4
    assert len({tuple(history.flatten().tolist()) for history in ours.values()}) == len(ours)
    for name, history in ours.items():
        assert history.equal(theirs[name]), name
        assert (history > 0).sum(1).tolist() == [3, 3], name


def test_evaluations_and_skipped_steps_leave_the_statistics_alone(oracle, workspace):
    samples = oracle.samples("llama-fp8-poisoned", count=24)
    clean = workspace.write_jsonl("clean.jsonl", samples)
    samples[9]["input_ids"][0] = POISON_TOKEN
    settings = layout(2, 2) | FP8 | {"checkpoint.every": 3, "train.threads": 1}
    settings = oracle.settings(workspace, "llama-fp8-poisoned", settings, samples)
    run = workspace.train(settings)
    assert [event.get("skipped", False) for event in run.steps] == [False, True, False]
    assert all((history > 0).sum() == 4 for history in histories(run, 3).values())

    evaluated = workspace.train(settings | {"data.eval": clean, "train.eval_every": 1}, name="seen")
    assert_identical(evaluated, run)
    again = workspace.actorpp("eval", evaluated.topology, "--json").json()
    assert again["loss"] == evaluated.events("eval")[-1]["loss"]


@pytest.mark.parametrize("precision", ["bf16", "delayed"])
def test_moving_and_resuming_change_no_bit(workspace, precision):
    settings = settings_for(workspace, num_hidden_layers=12, **FP8_WIDTHS) | RECIPES[precision]
    settings |= layout(2, chunks=4, layers=[11, 1])
    # The move must come, however noisy the machine, so the run goes on until it has.
    run, process, _ = start_endless(workspace, settings | {"supervisor.rebalance": True})
    move = wait_until(lambda: run.events("rebalance"), process)[0]
    wait_until(lambda: run.steps[-1]["step"] >= move["step"] + 2, process)
    process.terminate()
    workspace.finish(process, 75)
    assert_resumes_exactly(workspace, settings, run)


def test_checkpoints_pass_among_precisions(workspace):
    settings = settings_for(workspace, **FP8_WIDTHS)
    stints = [{}, FP8, BF16, FP8, FP8 | {"fp8.amax_history": 3}, CURRENT, BLOCKWISE]
    stints += [FP16 | {"train.loss_scale": 1024}, {}]  # low enough that no step is skipped
    for index, precision in enumerate(stints, 1):
        run = workspace.train(settings | precision | {"train.steps": 2 * index})
    assert [event["step"] for event in run.events("resume")] == [2, 4, 6, 8, 10, 12, 14, 16]
    exact = workspace.train(settings | {"train.steps": 18}, name="exact")
    assert run.losses == pytest.approx(exact.losses, rel=0.002)


def test_an_export_has_the_fp32_weights_and_no_statistics(workspace):
    run = workspace.train(TINY | FP8)
    workspace.actorpp("export", run.dir / "checkpoints/step-3", "exported")
    weights = load_file(workspace.folder / "exported/model.safetensors")
    assert weights.keys() == load_file(run.model / "model.safetensors").keys()
    assert not [name for name in weights if "amax" in name]
    assert not any(weight.equal(weight.bfloat16().float()) for weight in weights.values())
    generate = ["generate", run.topology, "--prompt", "a", "--max-new-tokens", 3, "--json"]
    assert workspace.actorpp(*generate).json()["token_ids"]


def test_widths_that_do_not_fit_stay_in_bf16_and_are_listed(workspace):
    settings = settings_for(workspace, "gpt2")
    run = workspace.train(settings | FP8)
    assert "attn.c_attn (36 to 108), attn.c_proj (36 to 36)" in run.outcome.stdout
    assert_identical(run, workspace.train(settings | BF16, name="bf16"))


@pytest.mark.parametrize("precision", [{}, FP8], ids=["fp32", "fp8"])
def test_fp8_communication_rounds_only_what_leaves_a_stage(oracle, workspace, precision):
    def run_as(name, stages, compressed, ranks=None):
        settings = layout(stages, chunks=2, layers="even") | precision
        settings |= {"train.threads": 1, "optimizer.lr": 0}  # so that all have the same weights
        settings = oracle.settings(
            workspace, "t5-fp8", settings | {"fp8.communication": compressed}
        )
        return workspace.train(settings, name=name, ranks=ranks)

    plain, compressed = run_as("plain", 4, False), run_as("compressed", 4, True, ranks=2)
    assert run_as("single", 1, True).losses == plain.losses
    assert run_as("together", 4, True).losses == compressed.losses != plain.losses
    for ours, theirs in zip(compressed.steps, plain.steps, strict=True):
        assert ours["loss"] == pytest.approx(theirs["loss"], rel=0.01)
        assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=0.1)


def test_200_steps_on_text_end_near_fp32(workspace):
    settings = (
        TINY
        | layout(2, chunks=2)
        | {
            "model.config.num_hidden_layers": 2,
            "data.train": ROOT / "examples/data/lighthouse.txt",
            "data.seq_len": 32,
            "train.steps": 200,
            "train.threads": 1,
            "optimizer.lr": 2e-3,
            "optimizer.schedule": "cosine",
        }
    )

    def final_loss(name, precision):
        return sum(workspace.train(settings | precision, name=name).losses[-10:]) / 10

    exact = final_loss("fp32", {})
    assert exact < math.log(256) / 2
    assert final_loss("bf16", BF16) == pytest.approx(exact, rel=0.01)
    assert final_loss("fp16", FP16) == pytest.approx(exact, rel=0.01)
    assert final_loss("blockwise", BLOCKWISE) == pytest.approx(exact, rel=0.03)
    assert final_loss("delayed", FP8) == pytest.approx(exact, rel=0.03)
    everything = CURRENT | {"fp8.format": "e4m3", "fp8.communication": True}
    assert final_loss("current", everything) == pytest.approx(exact, rel=0.03)
    exchanges = layout(2, 2, chunks=1, tensor=2, zero=3) | {"fp8.communication": "all"}
    assert final_loss("all", FP8 | exchanges) == pytest.approx(exact, rel=0.03)
