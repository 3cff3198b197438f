"""What only the emulated GPU can show: launches, memory at full size, and a failing NCCL."""

import pytest

from layouts import layout
from program import ROOT, TINY


def config(**keys):
    return {f"model.config.{key}": value for key, value in keys.items()}


LLAMA = config(model_type="llama", vocab_size=128256, hidden_size=2048, intermediate_size=8192)
LLAMA |= config(num_hidden_layers=4, num_attention_heads=32, num_key_value_heads=8)
GPT2 = config(
    model_type="gpt2", n_embd=768, n_layer=12, n_head=12, n_positions=1024, vocab_size=50257
)
NO_DROPOUT = config(attn_pdrop=0.0, resid_pdrop=0.0, embd_pdrop=0.0)
T5 = config(model_type="t5", d_model=1024, d_kv=64, d_ff=2816, num_heads=16, num_layers=2)
T5 |= config(vocab_size=32128, feed_forward_proj="gated-gelu")
NARROW = LLAMA | config(vocab_size=8000, hidden_size=1024, intermediate_size=3072)
DROPOUT = config(attention_dropout=0.1)
FP32 = {"train.precision": "fp32"}


def full_size(model, seq_len, batch_size, where=None):
    settings = {"data.train": "random", "data.seq_len": seq_len, "train.batch_size": batch_size}
    settings |= {"train.steps": 2, "train.precision": "bf16", "pipeline.chunks": 2}
    return model | settings | {"checkpoint.every": 0, "output.export": False} | (where or {})


SIZES = {
    "bf16": (1, full_size(LLAMA, 4096, 8)),
    "fp32": (1, full_size(LLAMA, 4096, 8, FP32 | layout(recompute=True))),
    "fp8": (1, full_size(LLAMA, 4096, 8, {"train.precision": "fp8"})),
    "lora": (1, full_size(LLAMA, 4096, 16, {"model.lora.rank": 16})),
    "dropout": (1, full_size(NARROW | DROPOUT, 8192, 2)),
    "gpt2": (1, full_size(GPT2, 1024, 16)),
    "t5": (1, full_size(T5, 2048, 8, FP32)),
    "two-gpus-a-rank": (1, full_size(LLAMA, 4096, 8, layout(2, schedule="zb-h1", chunks=4))),
    "replicas": (2, full_size(LLAMA, 512, 8)),
    "zero": (2, full_size(LLAMA, 2048, 8, layout(1, 2, zero=3))),
    "offload": (2, full_size(NARROW, 4096, 16, layout(1, 2, zero=2, offload="optimizer"))),
    "ring-attn": (
        2,
        full_size(NARROW | DROPOUT, 4096, 4, layout(sequence=2, sequence_mode="ring_attn")),
    ),
    "tensor": (2, full_size(LLAMA, 4096, 8, layout(tensor=2, sequence_mode="split_gather"))),
}


@pytest.mark.parametrize("name", SIZES)
def test_check_is_within_a_tenth_of_the_peak_and_the_run_fits_what_it_says(workspace, name):
    ranks, settings = SIZES[name]
    workspace.emulate(2)
    said = workspace.actorpp(
        "check", workspace.prepare(settings).topology, "-n", ranks, "--json"
    ).json()
    needed = max(worker["memory_bytes"] + worker["overhead_bytes"] for worker in said["workers"])
    workspace.emulate(2, "--no-values", "--memory-mib", needed >> 20)
    peaks = workspace.train(settings, ranks=ranks).events("end")[0]["peak_memory_bytes"]
    assert said["peak_memory_bytes"] == pytest.approx(peaks, rel=0.1)
    assert max(each["peak_bytes"] for each in workspace.take_counts()) == max(peaks)


def launches_a_step(workspace, settings, name):
    totals = []
    for steps in (1, 2):
        workspace.train(settings | {"train.steps": steps}, name=f"{name}-{steps}")
        totals.append(sum(each["launches"] for each in workspace.take_counts()))
    return totals[1] - totals[0]


def test_dropout_and_fp32_launch_nothing_for_each_sample(workspace):
    workspace.emulate(1, "--no-values")
    model = GPT2 | config(vocab_size=1000, n_layer=4) | layout(chunks=1)

    def launches(name, batch_size, settings):
        return launches_a_step(workspace, full_size({}, 256, batch_size, model | settings), name)

    assert launches("dropout", 16, {}) < 3 * launches("plain", 16, NO_DROPOUT)
    assert launches("few", 2, FP32) == launches("many", 16, FP32)


@pytest.mark.parametrize(
    "settings",
    [
        full_size(LLAMA | config(vocab_size=1000, num_hidden_layers=1), 32768, 2, FP32),
        full_size(T5 | config(vocab_size=1000, num_layers=1), 16384, 2),
    ],
    ids=["fp32", "bias-and-dropout"],
)
def test_attention_never_holds_a_samples_scores(workspace, settings):
    """One sample's would take 137 GB, and 17 GB in fp32."""
    workspace.emulate(1, "--no-values", "--memory-mib", 14000)
    assert "full scores" not in workspace.train(settings | {"train.steps": 1}).outcome.output


def test_a_gpu_without_fused_kernels_is_told_once(oracle, workspace):
    workspace.emulate(2, "--capability", 130)
    run = oracle.check(workspace, "t5", layout(1, 2, chunks=1), ranks=2)
    assert run.outcome.stderr.count("no fused kernels for compute capability 13.0") == 1


@pytest.mark.parametrize(
    ("capability", "precision", "cure"), [(80, "fp8", "bf16"), (75, "bf16", "fp16")]
)
def test_a_precision_that_the_gpu_lacks_is_refused_once(workspace, capability, precision, cure):
    workspace.emulate(2, "--capability", capability)
    run = workspace.train(TINY | {"train.precision": precision}, ranks=2, status=2)
    assert run.outcome.stderr.count(f'cuda:0 has {capability / 10}; use "{cure}"') == 1


def test_gpus_without_peer_access(oracle, workspace):
    workspace.emulate(4)
    where = layout(tensor=2, sequence=2, sequence_mode="all_to_all", chunks=1)
    oracle.check(workspace, "gpt2", where, env={"EMULATED_PEER_ACCESS": "0"})


def test_check_takes_fp8_on_gpus(workspace):
    command = [
        "check",
        ROOT / "examples/llama-405b.toml",
        "-n",
        4096,
        "--set",
        "train.precision=fp8",
    ]
    assert "fits" in workspace.actorpp(*command).stdout


def test_offload_pins_what_it_holds_and_gathers_over_nccl(workspace):
    workspace.emulate(2, "--no-values")
    model = LLAMA | config(
        vocab_size=1000, hidden_size=512, intermediate_size=1100, num_hidden_layers=32
    )

    def train(offload):
        settings = full_size(model, 16, 2, layout(1, 2, zero=3, offload=offload, chunks=1))
        run = workspace.train(settings | {"train.steps": 1}, name=offload, ranks=2)
        return run.events("end")[0]["held_bytes"][0]["offloaded"], workspace.take_counts()[0]

    (_, resident), (held, offloaded) = train("none"), train("all")
    assert offloaded["pinned_bytes"] == pytest.approx(held, rel=0.05)
    assert offloaded["nccl"] == resident["nccl"]


@pytest.mark.parametrize(
    ("env", "status", "text"),
    [
        ({"EMULATED_NCCL_VERSION": "22501"}, 2, "NCCL 2.25.1 is loaded"),
        ({"NCCL_LAUNCH_ORDER_IMPLICIT": "0"}, 2, 'NCCL_LAUNCH_ORDER_IMPLICIT is "0"'),
        ({"NCCL_COMM_BLOCKING": "1"}, 2, 'NCCL_COMM_BLOCKING is "1"'),
        ({"EMULATED_NCCL_HANG_AT": "6"}, 1, "did not end within 2 s"),
        ({"EMULATED_NCCL_FAIL_AT": "6"}, 1, "the network has failed"),
    ],
    ids=["version", "order", "blocking", "hang", "error"],
)
def test_an_nccl_that_would_hang_ends_the_job(workspace, env, status, text):
    workspace.emulate(2)
    settings = TINY | layout(2) | {"supervisor.timeout": 2}
    stderr = workspace.train(settings, ranks=2, env=env, status=status).outcome.stderr
    assert text in stderr
    if status == 2:
        assert stderr.count("error:") == 1
        workspace.train(
            settings | {"parallel.transport": "mpi", "train.steps": 1}, ranks=2, env=env
        )
