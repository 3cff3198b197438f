"""fp8.communication = "all"."""

import pytest
import torch

from layouts import layout
from long_runs import assert_identical, settings_for
from oracle import DEFAULTS
from program import TINY
from test_generate import generate
from training import train

MODEL = "llama-tied"
ALL = {"fp8.communication": "all"}
LAYOUTS = {
    "tensor": layout(tensor=2),
    "split-gather": layout(tensor=3, sequence_mode="split_gather", schedule="zb-h1"),
    "rings": layout(tensor=2, sequence=2, sequence_mode=["ring", "ring_attn"], chunks=2),
    "all-to-all": layout(sequence=2, sequence_mode="all_to_all"),
    "zero-1": layout(1, 3, zero=1),
    "zero-3": layout(1, 2, zero=3, offload="all", chunks=2),
}


def update_errors(ours, exact, start):
    return [(ours[key] - exact[key]).norm() / (exact[key] - start[key]).norm() for key in start]


@pytest.fixture(scope="module")
def pytorch(oracle):
    """One step's weights, and the worst error that e4m3 weights and activations cause in it."""
    settings = DEFAULTS | {"train.steps": 1}
    samples, start = oracle.samples(MODEL), oracle.weights(MODEL)
    exact = train(oracle.load(MODEL), samples, settings).weights

    def rounded(x):
        scale = x.detach().abs().max() / 448
        return x + ((x / scale).to(torch.float8_e4m3fn).float() * scale - x).detach()

    model = oracle.load(MODEL)
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.forward = lambda x, own=module: rounded(x) @ rounded(own.weight).T
        elif isinstance(module, torch.nn.Embedding):
            module.forward = lambda ids, own=module: rounded(own.weight)[ids]
    return exact, max(update_errors(train(model, samples, settings).weights, exact, start))


@pytest.mark.parametrize("how", ["ordered", "native", "nccl"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_updates_err_as_those_of_e4m3_products_do(oracle, workspace, pytorch, name, how):
    where = LAYOUTS[name] | {"parallel.collectives": "ordered" if how == "ordered" else "native"}
    ranks = None if how == "ordered" else 3 if name in ("split-gather", "zero-1") else 2
    if how == "nccl":
        workspace.use_gpus(4)
    settings = oracle.settings(workspace, MODEL, where | ALL | {"train.steps": 1})
    ours = oracle.weights(MODEL, workspace.train(settings, ranks=ranks).model)
    exact, yardstick = pytorch
    assert 0.1 * yardstick < max(update_errors(ours, exact, oracle.weights(MODEL))) < yardstick


def test_resuming_changes_no_bit_and_generation_works(workspace):
    settings = settings_for(workspace) | layout(2, 2, tensor=2, zero=2) | ALL
    workspace.train(settings | {"train.steps": 3})
    run = workspace.train(settings)
    assert_identical(run, workspace.train(settings, name="unbroken"))
    assert generate(workspace, run)["token_ids"]


def test_simulate_counts_half_of_bf16s_bytes(workspace):
    def traffic(communication):
        settings = TINY | layout(1, 2, tensor=2, zero=3) | {"train.precision": "bf16"}
        settings |= {"model.lora.rank": 1, "model.config.hidden_size": 512}
        topology = workspace.prepare(settings | {"fp8.communication": communication}).topology
        return workspace.actorpp("simulate", topology, "--hardware", "h100", "--json").json()[
            "traffic"
        ]

    plain, in_fp8 = traffic(True), traffic("all")
    for axis in "tensor", "replicas":
        assert in_fp8[axis]["bytes"] / plain[axis]["bytes"] == pytest.approx(0.51, abs=0.02)
