"""Fixed shapes replay as CUDA graphs, which change no result."""

import os
import random

import pytest

from layouts import WITHOUT_NCCL, layout
from long_runs import assert_identical
from program import DEVICE, TINY
from samples import decoder_sample, pair_sample
from test_gpu_resources import LLAMA, NO_DROPOUT, config, full_size

REPLAYS = "blocks replay as CUDA graphs"
OFF = {"ACTORPP_CUDA_GRAPHS": "0"}
ON_A_REAL_GPU = DEVICE == "cuda" and "EMULATED_GPUS" not in os.environ

BLOCKS, CHUNKS, BATCH = 2, 2, 4
RUN = TINY | {"train.steps": 5, "train.batch_size": BATCH, "checkpoint.every": 0}
RUN |= {"pipeline.chunks": CHUNKS, "pipeline.schedule": "1f1b", "supervisor.rebalance": False}
RUN |= {"optimizer.name": "sgd", "optimizer.lr": 0.1} | config(num_hidden_layers=BLOCKS)
NO_MODEL = {key: None for key in RUN if key.startswith("model.")} | config(vocab_size=259)
GPT2 = NO_MODEL | config(model_type="gpt2", n_embd=32, n_layer=BLOCKS, n_head=4, n_positions=16)
T5 = NO_MODEL | config(model_type="t5", d_model=32, d_kv=8, d_ff=48, num_heads=4, num_layers=2)
BF16, FP8 = {"train.precision": "bf16"}, {"train.precision": "fp8"}


def assert_same(run, eager, settings):
    if not ON_A_REAL_GPU:
        assert_identical(run, eager)
        return
    # Attention's backward adds in no fixed order there.
    tolerance = 1e-4 if settings.get("train.precision", "fp32") == "fp32" else 5e-3
    for key in ("loss", "grad_norm"):
        ours, theirs = ([step[key] for step in each.steps] for each in (run, eager))
        assert ours == pytest.approx(theirs, rel=tolerance)


def total(workspace, *names):
    """The emulator's figures over all ranks, or None where the GPUs are not this test's own."""
    if DEVICE == "cuda":
        return None
    counts = workspace.take_counts()
    return [sum(each[name] for each in counts) for name in names]


def compare(workspace, settings, graph_launches, ranks=None):
    """Trains with graphs and without, and returns both."""
    eager = workspace.train(settings, name="eager", ranks=ranks, env=OFF)
    assert total(workspace, "graph_launches") in (None, [0])
    run = workspace.train(settings, ranks=ranks)
    assert total(workspace, "graph_launches") in (None, [graph_launches])
    assert "CUDA graphs" not in eager.outcome.stderr
    assert (REPLAYS in run.outcome.stderr) == (graph_launches > 0)
    assert_same(run, eager, settings)
    return run, eager


def data_of(workspace, lengths, name="train.jsonl"):
    generator = random.Random(0)
    samples = [decoder_sample(length, length - 1, generator) for length in lengths]
    data = {"data.train": workspace.write_jsonl(name, samples).name, "data.shuffle": False}
    return data | {"data.tokenizer": "bytes"} | config(vocab_size=259)


# The ranks, the GPUs, the settings, and the graphs that steps 3 to 5 launch for a microbatch.
LAYOUTS = {
    "one-worker": (None, 1, BF16, 3 * BLOCKS * 2),
    "split-backward": (None, 1, layout(2, schedule="zb-h1", chunks=4) | BF16, 3 * BLOCKS * 3),
    "zbv": (2, 2, layout(2, schedule="zbv") | config(num_hidden_layers=4), 3 * 4 * 3),
    "recompute": (None, 2, layout(2, schedule="gpipe", recompute=True), 3 * BLOCKS * 2),
    "replicas": (2, 2, layout(1, 2, zero=1, offload="optimizer") | BF16, 2 * 3 * BLOCKS * 2),
    "lora": (2, 2, layout(2) | WITHOUT_NCCL | {"model.lora.rank": 2}, 3 * BLOCKS * 2),
    "gpt2": (None, 1, GPT2 | NO_DROPOUT | BF16, 3 * BLOCKS * 2),
    # The first step has no history of amaxes, so the capture comes a step later.
    "fp8": (None, 1, layout(2, schedule="zb-h1", recompute=[1, 0]) | FP8, 2 * BLOCKS * 3),
    "fp8-current": (None, 1, FP8 | {"fp8.recipe": "current"}, 3 * BLOCKS * 2),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_replaying_changes_nothing(workspace, name):
    ranks, gpus, settings, graphs = LAYOUTS[name]
    workspace.use_gpus(gpus)
    settings = RUN | settings
    compare(workspace, settings, graphs * settings["pipeline.chunks"], ranks)


def test_an_encoder_and_decoder_replay_with_their_uploads(workspace):
    workspace.use_gpus(1)
    generator = random.Random(0)
    samples = [pair_sample(*lengths, generator) for lengths in [(9, 4), (5, 7)] * 10]
    settings = RUN | data_of(workspace, []) | T5 | config(dropout_rate=0.0)
    workspace.write_jsonl("train.jsonl", samples)
    compare(workspace, settings | layout(2, layers=[3, 1]), 3 * 4 * 2 * CHUNKS)


def test_evaluations_and_checkpoints_leave_fp8_graphs_alone(workspace):
    workspace.use_gpus(1)
    others = data_of(workspace, [3, 16, 9], "eval.jsonl")["data.train"]
    settings = RUN | data_of(workspace, [8] * 20) | FP8 | {"train.steps": 6}
    settings |= {"data.eval": others, "train.eval_every": 1, "checkpoint.every": 2}
    runs = compare(workspace, settings, 3 * BLOCKS * 2 * CHUNKS)
    ours, theirs = ([event["loss"] for event in run.events("eval")] for run in runs)
    assert len(ours) == 6
    assert ours == pytest.approx(theirs, rel=5e-3 if ON_A_REAL_GPU else 0, abs=0)


# Each letter is a step. In the others than "=", one of four microbatches is shorter.
STEPS = {"=": [8, 8, 8, 8], "a": [5, 8, 8, 8], "b": [8, 5, 8, 8], "c": [8, 8, 5, 8]}


@pytest.mark.parametrize(
    ("steps", "passes"),
    [
        ("===c=a=", 2 * (4 + 2 + 4 + 0 + 4)),
        ("===bc=====", 2 * (4 + 1 + 2 + 4)),
        # In the capture step, the backwards that follow another shape are eager too.
        ("==c=====", 2 + 2 * 4),
        ("abcab", 0),
    ],
    ids=["one-step-differs", "two-steps-differ", "the-capture-differs", "ragged"],
)
def test_microbatches_of_other_shapes_are_eager(workspace, steps, passes):
    """Graphs that are dropped come back after four steady steps."""
    workspace.use_gpus(1)
    settings = RUN | data_of(workspace, [length for step in steps for length in STEPS[step]])
    settings |= layout(2, schedule="gpipe", chunks=4) | {"train.steps": len(steps)}
    compare(workspace, settings, BLOCKS * passes)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        (config(attention_dropout=0.1), "dropout's masks"),
        (layout(tensor=2), "the blocks have collectives"),
        (layout(1, 2, zero=2), "ZeRO or offload"),
        (layout(offload="all"), "ZeRO or offload"),
        ({"train.batch_size": 3}, "a step's microbatches differ"),
    ],
    ids=["dropout", "tensor", "zero", "offload", "uneven"],
)
def test_what_cannot_be_replayed_is_told_once(workspace, settings, reason):
    workspace.use_gpus(2)
    stderr = workspace.train(RUN | {"train.steps": 3} | settings).outcome.stderr
    assert (
        stderr.count("CUDA graphs") == stderr.count(f"CUDA graphs are not used, as {reason}") == 1
    )
    assert total(workspace, "graph_launches") in (None, [0])


def test_graphs_take_an_eager_steps_memory_and_only_if_there_is_room(workspace):
    settings = full_size(LLAMA | config(vocab_size=1000), 4096, 16, layout(chunks=8))

    def train(name, steps, *options, env=None):
        workspace.emulate(1, "--no-values", *options)
        run = workspace.train(settings | {"train.steps": steps}, name=name, env=env)
        return run.outcome.stderr, workspace.take_counts()[0]

    (_, eager), (_, replayed) = train("eager", 5, env=OFF), train("replayed", 5)
    assert replayed["graph_launches"] == 3 * 4 * 2 * 8
    assert replayed["syncs"] == eager["syncs"]
    assert replayed["launches"] == pytest.approx(eager["launches"], rel=0.01)
    assert replayed["peak_bytes"] == pytest.approx(eager["peak_bytes"], rel=0.02)

    stderr, tight = train("tight", 3, "--memory-mib", (replayed["reserved_bytes"] >> 20) - 1)
    assert "no room" in stderr
    assert tight["graph_launches"] == 0


def test_another_allocator(workspace):
    workspace.use_gpus(1)
    uncached = workspace.train(RUN, name="uncached", env={"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"})
    assert "caching allocator is turned off" in uncached.outcome.stderr
    run = workspace.train(RUN, env={"PYTORCH_ALLOC_CONF": "expandable_segments:False"})
    assert REPLAYS in run.outcome.stderr
    assert_same(run, uncached, RUN)


def test_the_switch_takes_0_or_1(workspace):
    workspace.use_gpus(1)
    run = workspace.train(RUN, env={"ACTORPP_CUDA_GRAPHS": "no"}, ranks=2, status=2)
    assert run.outcome.stderr.count('ACTORPP_CUDA_GRAPHS is "no"; give 0 or 1') == 1
