"""Features in combinations that nobody chose. scripts/sweep draws more of them."""

import itertools
import math
import os
import random
import tomllib

import pytest

from layouts import SCHEDULES, layout
from program import CAN_EMULATE
from samples import decoder_sample, pair_sample
from test_cuda_graphs import OFF, REPLAYS, assert_same
from tiny_models import FP8_MODELS, RECENT_FP8_MODELS, RECENT_MODELS, RECIPES, count_experts

FIRST, LAST = map(int, os.environ.get("ACTORPP_TEST_SEEDS", "1-20").split("-"))
MODELS = ["llama", "llama-pad-tied", "llama-biases", "qwen2", "qwen3", "gpt2"]
MODELS += ["t5", "t5-gated", "t5-flan", *RECENT_MODELS]
OPTIMIZERS = [
    {},
    {},
    {"optimizer.momentum": 0.8, "optimizer.weight_decay": 0.1, "optimizer.clip_norm": 0.4},
    {"optimizer.name": "adamw", "optimizer.lr": 0.01, "optimizer.eps": 1e-3},
    {"optimizer.schedule": "cosine", "optimizer.warmup_steps": 1},
    {"optimizer.schedule": "linear", "optimizer.decay_steps": 2, "optimizer.min_lr": 0.01},
]
PRECISIONS = [
    {"train.precision": "bf16"},
    {"train.precision": "fp8", "fp8.amax_history": 2},
    {"train.precision": "fp8", "fp8.recipe": "current", "fp8.format": "e4m3"},
    {"train.precision": "fp8", "fp8.recipe": "blockwise"},
    {"train.precision": "fp16", "train.loss_scale": 1024},
]
LORA = {"model.lora.rank": 2}
OFFLOADS = ["none", "none", "optimizer", "all", "auto", {"optimizer": 0.4, "parameters": 0.7}]
GPUS = [0] * 20 + [1, 3, 9, 9]  # an emulated run takes several times as long
MAX_WORKERS = 24
MAX_EMULATED_WORKERS = 9


def draw_split(draw, blocks, pieces):
    """Only the first and the last piece may be without a block."""
    boundaries = [0, *sorted(draw.sample(range(blocks + 1), pieces - 1)), blocks]
    return [end - begin for begin, end in itertools.pairwise(boundaries)]


def draw_layout(draw, blocks):
    schedule = draw.choice(SCHEDULES)
    virtual = {"interleaved": draw.randint(2, 3), "auto": draw.randint(1, 2)}
    virtual |= {"zbv": 2, "dualpipev": 2}
    virtual_stages = virtual.get(schedule, 1)
    stages = draw.randint(1, min(4, (blocks + 2) // virtual_stages))
    pieces = stages * virtual_stages
    layers = draw_split(draw, blocks, pieces)
    recompute = draw.choice([False, True, [draw.randint(0, count) for count in layers]])
    if isinstance(recompute, bool) and pieces <= blocks:
        layers = draw.choice([layers, "auto", "even"])
    return layout(
        stages,
        draw.randint(1, 3),
        schedule=schedule,
        virtual_stages=virtual_stages,
        chunks=draw.choice(["auto", draw.randint(1, 9)]),
        layers=layers,
        recompute=recompute,
        barrier=draw.choice([False, True]),
    )


def draw_axes(draw, config):
    heads = next(
        config[key] for key in ("num_attention_heads", "n_head", "num_heads") if key in config
    )
    if config["model_type"] == "phi3" or "linear_num_key_heads" in config:
        heads = config.get("linear_num_key_heads", config["num_key_value_heads"])
    tensor = draw.choice([1, 1, 2, draw.randint(2, heads)])
    decoder_only = config["model_type"] != "t5"
    in_tensor = (
        draw.choice(["none", "split_gather", "ring"]) if decoder_only and tensor > 1 else "none"
    )
    in_context = (
        draw.choice(["none", "none", "all_to_all", "ring_attn"]) if decoder_only else "none"
    )
    if in_context == "ring_attn" and {"sliding_window", "linear_num_key_heads"} & config.keys():
        in_context = "all_to_all"
    return {
        "parallel.tensor": tensor,
        "parallel.sequence": 1 if in_context == "none" else draw.randint(2, 3),
        "parallel.sequence_mode": [in_tensor, in_context],
        "parallel.zero": draw.randint(0, 3),
        "parallel.offload": draw.choice(OFFLOADS),
    }


def draw_sharding(draw, where):
    """Keys that depend on the others. Each is given, so that it replaces another layout's."""
    zero = where["parallel.zero"]
    groups = draw.choice([1, 2]) if zero else 1
    by_size = draw.choice([False, False, True])
    return {
        "parallel.replicas": groups * where["parallel.replicas"],
        "parallel.zero_group": where["parallel.replicas"] if groups > 1 else "auto",
        "parallel.zero_parameters": draw.choice([1, 1, 0.3, 0.7]) if zero == 3 else 1,
        "parallel.prefetch": draw.choice(["auto", 0, 3]) if zero == 3 else "auto",
        "parallel.memory_limit": draw.choice([None, "60GB"]),
        "pipeline.chunks": "auto" if by_size else where["pipeline.chunks"],
        "pipeline.microbatch_size": draw.randint(1, 3) if by_size else None,
    }


def draw_expert(draw, where, config):
    experts, group = count_experts(config), where["parallel.zero_group"]
    replicas = where["parallel.replicas"] if group == "auto" else group
    largest = math.gcd(experts, replicas) if experts else 1
    return {"parallel.expert": draw.choice([1, largest, largest])}


def draw_objective(draw, config):
    """Adapters and balancing."""
    lora = draw.choice([{}, {}, {}, LORA, LORA | {"model.lora.targets": ["all-linear"]}])
    if not count_experts(config):
        return lora
    balance = draw.choice(["sample", "bias" if "n_group" in config and not lora else None])
    return lora | ({"moe.balance": balance, "moe.coefficient": 0.05} if balance else {})


def draw_fine_tuning(draw, model, settings):
    """Packing, the objective, kinds of adapter, groups and Muon."""
    chosen = draw.choice([{}, {}, {"data.pack": True}])
    chosen |= draw.choice([{}, {}, {}, {"train.objective": "dpo"}])
    if "model.lora.rank" in settings:
        chosen |= draw.choice([{}, {"model.lora.rslora": True, "model.lora.alpha": 8}])
        chosen |= draw.choice([{}, {"model.quantize": "nf4"}]) if "gpt2" not in model else {}
        if not count_experts(RECIPES[model].config):
            chosen |= draw.choice([{}, {"model.lora.dora": True}])
        return chosen | draw.choice([{}, {}, {"model.lora.modules_to_save": ["lm_head"]}])
    groups = [{"match": "*.0.*", "frozen": True}, {"match": "*.1.*", "lr_scale": 0.5}]
    chosen |= draw.choice([{}, {"optimizer.groups": groups}])
    # Routing and DPO magnify the rounding of Muon's first step, so they have tests of their own.
    magnifies = count_experts(RECIPES[model].config) or "train.objective" in chosen
    if "optimizer.name" not in settings and not magnifies:
        muon = {"optimizer.name": "muon", "optimizer.lr": 0.01, "optimizer.eps": 1e-3}
        chosen |= draw.choice([{}, {}, muon | {"train.batch_size": 16}])
    return chosen


def draw_device_map(draw, blocks):
    """Ranges that cover one of T5's stacks, in place of the stages and their split."""
    cut = draw.randint(1, blocks // 2 - 1)
    ranges = {"pipeline.device_map": f"0:0-{cut},1:{cut}-{blocks // 2}", "pipeline.stages": 2}
    return ranges | dict.fromkeys(
        ["pipeline.layers", "pipeline.virtual_stages", "pipeline.recompute"]
    )


def workers_in(where):
    axes = ["pipeline.stages", "parallel.replicas", "parallel.tensor", "parallel.sequence"]
    return math.prod(where[axis] for axis in axes)


def draw_workers(draw, oracle, model):
    """A layout on every axis, and ranks that can host it."""
    while True:
        where = draw_layout(draw, oracle.blocks(model)) | draw_axes(draw, RECIPES[model].config)
        where |= draw_sharding(draw, where) | {"pipeline.device_map": None}
        where |= draw_expert(draw, where, RECIPES[model].config)
        if model == "t5" and draw.choice([False, True]):
            where |= draw_device_map(draw, oracle.blocks(model))
        workers = workers_in(where)
        if workers <= MAX_WORKERS:
            return where, draw.choice([None, *(n for n in range(2, 7) if workers % n == 0)])


def log_probs(run):
    """DPO's loss comes from a small difference of these, which magnifies their rounding."""
    return [step.get("logps/chosen", -step["loss"]) for step in run.steps]


@pytest.mark.parametrize("seed", range(FIRST, LAST + 1))
def test_random_layout(oracle, workspace, seed):
    draw = random.Random(seed)
    precision = PRECISIONS[seed // 4 % len(PRECISIONS)] if seed % 4 == 0 else {}
    model = draw.choice(FP8_MODELS + RECENT_FP8_MODELS if precision else MODELS)
    where, ranks = draw_workers(draw, oracle, model)
    settings = where | draw.choice(OPTIMIZERS)
    settings |= draw_objective(draw, RECIPES[model].config)
    settings |= draw.choice([{}, {"data.eval": "train.jsonl", "train.eval_every": 1}])
    settings |= {
        "train.batch_size": draw.choice([3, 8]),
        "checkpoint.every": draw.randint(0, 2),
        "checkpoint.snapshot_every": draw.randint(0, 2),
        "supervisor.rebalance": draw.choice([False, True, "auto"]),
        "output.trace": draw.choice([False, True]),
        "output.profile": draw.choice([False, False, True]),
    }
    settings |= draw_fine_tuning(random.Random(f"fine-tuning {seed}"), model, settings)
    # From draws of their own, so that a seed's layout is the same with and without an emulator.
    devices = random.Random(f"devices {seed}")
    gpus = devices.choice(GPUS) if CAN_EMULATE and workers_in(where) <= MAX_EMULATED_WORKERS else 0
    settings |= {"parallel.collectives": devices.choice(["auto", "auto", "ordered", "native"])}
    if gpus:
        workspace.use_gpus(MAX_EMULATED_WORKERS if model == "t5" else gpus)  # a map names its GPUs
        settings |= {"parallel.transport": devices.choice(["auto", "auto", "mpi"])}
    print(f"ACTORPP_TEST_SEEDS={seed}-{seed}: {model} on {ranks} ranks, {gpus} GPUs, {settings}")
    if seed % 3 == 0:
        earlier, earlier_ranks = draw_workers(draw, oracle, model)
        print(f"after two steps on {earlier_ranks} ranks with {earlier}")
        earlier |= {"train.steps": 2, "checkpoint.every": 2}
        workspace.train(oracle.settings(workspace, model, settings | earlier), ranks=earlier_ranks)
    exact = oracle.check(workspace, model, settings, ranks=ranks)
    assert len(exact.events("resume")) == (seed % 3 == 0)
    if not precision:
        return

    # No oracle rounds as we do, but one stage with the same microbatches must give the same bits.
    chunks = tomllib.loads((exact.dir / "resolved.toml").read_text())["pipeline"]["chunks"]
    settings = oracle.settings(workspace, model, settings | precision | {"train.threads": 1})
    if gpus or settings["parallel.collectives"] == "native":
        native = workspace.train(settings, name="native", ranks=ranks)
        assert log_probs(native) == pytest.approx(log_probs(exact), rel=0.02), precision
        settings |= {"parallel.collectives": "ordered", "parallel.transport": "mpi"}
    uncut = {key: value for key, value in settings.items() if not key.startswith("pipeline.")}
    ours = workspace.train(settings, name="split", ranks=ranks)
    theirs = workspace.train(uncut | {"pipeline.chunks": chunks}, name="uncut")
    figures = [[(step["loss"], step["grad_norm"]) for step in run.steps] for run in (ours, theirs)]
    assert figures[0] == figures[1], precision
    assert log_probs(ours) == pytest.approx(log_probs(exact), rel=0.02), precision
    in_fp8 = workspace.train(settings | {"fp8.communication": "all"}, name="all", ranks=ranks)
    assert log_probs(in_fp8) == pytest.approx(log_probs(exact), rel=0.03), precision


@pytest.mark.parametrize("seed", [seed for seed in range(FIRST, LAST + 1) if seed % 4 == 1])
def test_random_layout_as_cuda_graphs(oracle, workspace, seed):
    """The third step is captured. Of the three that replay it, the second has a shorter sample."""
    draw = random.Random(f"graphs {seed}")
    model = draw.choice(MODELS)
    while True:
        where = draw_layout(draw, oracle.blocks(model)) | {"pipeline.chunks": draw.randint(1, 5)}
        workers = where["pipeline.stages"] * where["parallel.replicas"]
        if workers <= MAX_EMULATED_WORKERS:
            break
    batch_size = where["parallel.replicas"] * where["pipeline.chunks"] * draw.randint(1, 2)
    settings = where | draw.choice(OPTIMIZERS) | draw_objective(draw, RECIPES[model].config)
    settings |= draw.choice([{}, {"data.eval": "train.jsonl", "train.eval_every": 4}])
    settings |= {"parallel.zero": draw.randint(0, 1), "supervisor.rebalance": False}
    settings |= {"train.batch_size": batch_size, "train.steps": 6}
    lengths = [7] * (6 * batch_size)
    lengths[4 * batch_size + draw.randrange(batch_size)] = 5
    make = pair_sample if model.startswith("t5") else decoder_sample
    samples = [make(length, length - 2, draw) for length in lengths]
    ranks = draw.choice([None, *(n for n in range(2, 5) if workers % n == 0)])
    print(f"ACTORPP_TEST_SEEDS={seed}-{seed}: {model} on {ranks} ranks, {settings}")
    workspace.use_gpus(draw.choice([1, workers]))
    settings = oracle.settings(workspace, model, settings, samples)
    run = workspace.train(settings, ranks=ranks)
    assert_same(run, workspace.train(settings, name="eager", ranks=ranks, env=OFF), settings)
    assert REPLAYS in run.outcome.stderr
    assert "CUDA graphs are not used" not in run.outcome.stderr
