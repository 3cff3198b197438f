"""Expert parallelism and balancing. The oracle also checks each step's tokens by expert."""

import json
import random
import re

import pytest

from layouts import SCHEDULES, layout, on_ranks
from program import ROOT, TINY
from samples import IGNORED, decoder_sample
from test_generate import generate, greedy
from tiny_models import EXPERT_MODELS

ADAM = {"optimizer.name": "adamw", "optimizer.lr": 0.01, "optimizer.eps": 1e-3}
SAMPLE = {"moe.balance": "sample", "moe.coefficient": 0.5}
BIAS = {"moe.balance": "bias", "moe.coefficient": 0.05}
ALL_LINEAR = {"model.lora.rank": 2, "model.lora.targets": ["all-linear"]}
MOE = TINY | {"model.config.model_type": "mixtral", "model.config.num_local_experts": 4}


@pytest.mark.parametrize(
    ("model", "schedule"), zip([*EXPERT_MODELS, "mixtral", "mixtral"], SCHEDULES, strict=True)
)
def test_each_family_and_schedule(oracle, workspace, model, schedule):
    settings = layout(2, 2, expert=2, schedule=schedule, chunks=2) | SAMPLE
    oracle.check(workspace, model, settings, ranks=2)


@pytest.mark.parametrize(
    ("settings", "ranks"),
    [
        on_ranks(4, replicas=4, expert=2, zero=1, collectives="native"),
        on_ranks(2, replicas=4, expert=2, zero=3, tensor=2, sequence_mode="split_gather"),
        on_ranks(None, replicas=8, expert=2, zero=2, zero_group=4, offload="all"),
        on_ranks(None, replicas=4, expert=4, zero=3, sequence=2, sequence_mode="all_to_all"),
    ],
)
@pytest.mark.parametrize(
    ("model", "balance"), [("gpt-oss", SAMPLE | ALL_LINEAR), ("deepseek", BIAS)]
)
def test_with_every_axis(oracle, workspace, model, balance, settings, ranks):
    oracle.check(workspace, model, settings | balance | {"optimizer.clip_norm": 0.5}, ranks=ranks)


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("glm4-moe", layout(1, 4, expert=2, zero=3, chunks=2) | BIAS),
        (
            "qwen3.5-moe",
            layout(2, 2, expert=2, schedule="zb-h1", chunks=2, recompute=True) | SAMPLE,
        ),
        ("mixtral", layout(1, 2, expert=2, tensor=2, transport="mpi") | ALL_LINEAR),
    ],
)
def test_on_gpus_with_empty_microbatches(oracle, workspace, model, settings):
    workspace.use_gpus(4)
    oracle.check(workspace, model, settings | {"train.batch_size": 3}, ranks=2)


@pytest.mark.parametrize("balance", [{}, SAMPLE], ids=["none", "sample"])
def test_idle_experts_and_replicas_hang_nothing(oracle, workspace, balance):
    """Five tokens for twelve experts, on four replicas. One sample has nothing to score."""
    draw = random.Random(0)
    samples = [decoder_sample(3, 2, draw), {"input_ids": [7, 9], "labels": [IGNORED] * 2}]
    settings = layout(2, 4, expert=4, chunks=2) | {
        "train.batch_size": 2,
        "data.eval": "train.jsonl",
    }
    run = oracle.check(workspace, "qwen3-moe", settings | balance, samples=samples, ranks=2)
    assert 0 in run.steps[0]["expert_load"]["0"]
    expected = oracle.evaluate(oracle.load("qwen3-moe", run.model), samples)
    assert run.events("eval")[-1]["loss"] == pytest.approx(expected["loss"], rel=1e-5)


def test_generates(oracle, workspace):
    run = workspace.prepare(oracle.settings(workspace, "deepseek", layout(2, 4, expert=2)))
    assert generate(workspace, run, ranks=2)["token_ids"] == greedy(oracle.load("deepseek"))


@pytest.mark.parametrize(
    ("model", "extra"), [("deepseek", BIAS), ("gpt-oss", {}), ("mixtral", ALL_LINEAR)]
)
def test_resumes_under_any_other_expert(oracle, workspace, model, extra):
    saving = ADAM | extra | {"checkpoint.every": 1}
    for steps, where in [
        (1, layout(1, 4, expert=2, tensor=2, zero=3)),
        (2, layout(2, 4, expert=4)),
    ]:
        workspace.train(oracle.settings(workspace, model, saving | where | {"train.steps": steps}))
    run = oracle.check(workspace, model, saving | layout(tensor=3))
    assert [event["step"] for event in run.events("resume")] == [1, 2]
    workspace.actorpp("export", run.dir / "checkpoints/step-3", "again")
    again, first = (oracle.weights(model, each) for each in (workspace.folder / "again", run.model))
    assert [name for name in first if not again[name].equal(first[name])] == []


@pytest.mark.parametrize(
    ("model", "targets", "stacks"),
    [
        ("gpt-oss", ["gate_up_proj"], ["gate_up_proj"]),
        ("mixtral", ["w2"], ["down_proj"]),
        ("deepseek", ["gate_proj", "up_proj", "down_proj"], ["gate_up_proj", "down_proj"]),
    ],
)
def test_adapters_on_experts_load_in_peft_and_merge(oracle, workspace, model, targets, stacks):
    settings = layout(1, 2, expert=2) | {"model.lora.rank": 3, "model.lora.targets": targets}
    run = oracle.check(workspace, model, settings)
    config = json.loads((run.model / "adapter_config.json").read_text())
    assert config["target_parameters"] == [f"mlp.experts.{stack}" for stack in stacks]

    workspace.actorpp("export", run.model, "merged", "--merge-lora")
    merged = oracle.weights(model, workspace.folder / "merged")
    expected = oracle.load(model, run.model).merge_and_unload().state_dict()
    name = f"model.layers.2.mlp.experts.{stacks[0]}"
    assert not merged[name].equal(oracle.weights(model)[name])
    assert [name for name in merged if (merged[name] - expected[name]).abs().max() > 1e-7] == []


def test_the_report_shows_each_expert(workspace):
    run = workspace.train(MOE | SAMPLE)
    page = (run.dir / "report.html").read_text()
    shown = [int(count) for count in re.findall(r"expert \d+: (\d+) tokens", page)]
    assert shown == [count for block in run.steps[-1]["expert_load"].values() for count in block]
    assert sum(shown) == 4 * 2 * 8 * 16  # blocks, choices, samples and tokens
    assert "Balancing loss" in page


def test_launches_do_not_grow_with_the_experts_and_the_host_waits_once_a_layer(workspace):
    def a_step(experts, where):
        totals = []
        for steps in (1, 2):
            settings = (
                MOE | where | {"model.config.num_local_experts": experts, "train.steps": steps}
            )
            settings |= {"checkpoint.every": 0, "output.export": False}
            workspace.train(settings, name=f"{experts}-{len(where)}-{steps}")
            (counts,) = workspace.take_counts()
            totals.append(counts)
        return {key: totals[1][key] - totals[0][key] for key in ("launches", "syncs")}

    workspace.emulate(2)
    alone = a_step(4, layout(chunks=1))
    assert alone == a_step(16, layout(chunks=1))
    assert alone["syncs"] == 1
    assert a_step(4, layout(1, 2, expert=2, chunks=1))["syncs"] == 2 * (1 + 4)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (TINY | layout(1, 2, expert=2), "parallel.expert: 2 workers would divide the experts"),
        (MOE | layout(1, 3, expert=3), "3 does not divide the model's 4 experts"),
        (MOE | layout(1, 3, expert=2), "2 does not divide the 3 replicas"),
        (MOE | layout(1, 4, expert=4, zero=1, zero_group=2), "not a multiple of parallel.expert"),
        (TINY | SAMPLE, "moe.balance: this llama model has no experts"),
        (MOE | BIAS, 'no "bias" to update; use "sample"'),
        (MOE | {"moe.coefficient": 0.1}, "moe.coefficient: has no use"),
        (MOE | {"model.config.output_router_logits": True}, 'set moe.balance = "sample"'),
        (MOE | {"model.config.router_jitter_noise": 0.1}, "router_jitter_noise: only 0.0"),
        (MOE | {"model.config.num_experts_per_tok": 5}, "num_experts_per_tok: must be"),
        (MOE | ALL_LINEAR | {"model.lora.dropout": 0.1}, "model.lora.dropout: 0.1 is not possible"),
    ],
)
def test_refusals(workspace, settings, words):
    assert workspace.train(settings, status=2).outcome.stderr.count(words) == 1


# The totals and the active parameters are those that the models' makers give, in billions.
@pytest.mark.parametrize(
    ("name", "ranks", "total", "active"),
    [("deepseek-v3", 2048, 671, 37), ("qwen3-235b", 256, 235, 22)],
)
def test_the_large_examples_fit_and_are_planned(workspace, name, ranks, total, active):
    arguments = [ROOT / f"examples/{name}.toml", "-n", ranks, "--hardware", "h100", "--json"]
    checked = workspace.actorpp("check", *arguments).json()
    assert checked["fits"] is True
    assert checked["parameters"] // 10**9 == total
    assert checked["active_parameters"] // 10**9 == active
    assert workspace.actorpp("plan", *arguments).json()["plans"][0]["expert"] > 1
