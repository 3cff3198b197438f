"""What a run on the CPU chooses for itself: its layout, and its matrix product."""

import os
import tomllib

import pytest

from program import DEVICE, TINY

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="a GPU's run chooses neither")

# Wide enough for replicas to pay, and for LibTorch's product to be used.
WIDER = TINY | {
    "model.config.hidden_size": 128,
    "model.config.intermediate_size": 800,
    "data.seq_len": 64,
    "train.steps": 4,
}
STATED = WIDER | {"pipeline.stages": 1, "train.threads": 1}


@pytest.fixture
def two_cores():
    """Processes started meanwhile inherit them."""
    cores = os.sched_getaffinity(0)
    if len(cores) < 2:
        pytest.skip("this machine has one core")
    os.sched_setaffinity(0, sorted(cores)[:2])
    yield
    os.sched_setaffinity(0, cores)


def resolved_layout(run):
    resolved = tomllib.loads((run.dir / "resolved.toml").read_text())
    keys = resolved["pipeline"] | resolved["parallel"]
    return {key: keys[key] for key in ("stages", "replicas", "zero", "chunks")}


@pytest.mark.usefixtures("two_cores")
@pytest.mark.parametrize("ranks", [None, 2])
def test_the_default_layout_is_what_check_shows_and_resumes_exactly(workspace, ranks):
    whole = workspace.train(WIDER, name="whole", ranks=ranks)
    layout = resolved_layout(whole)
    assert layout["stages"] * layout["replicas"] == 2
    shown = workspace.actorpp("check", whole.topology, "-n", ranks or 1, "--json").json()
    assert layout.items() <= shown.items()

    workspace.train(WIDER | {"train.steps": 2}, ranks=ranks)
    assert workspace.train(WIDER, ranks=ranks).losses == whole.losses


@pytest.mark.usefixtures("two_cores")
def test_a_run_from_before_the_planner_keeps_its_layout(workspace):
    unplanned = WIDER | {"pipeline.stages": 1}
    whole = workspace.train(unplanned, name="whole")
    assert resolved_layout(whole) == {"stages": 1, "replicas": 1, "zero": 0, "chunks": 4}

    workspace.train(unplanned | {"train.steps": 2})
    resumed = workspace.train(WIDER)
    assert resolved_layout(resumed) == resolved_layout(whole)
    assert resumed.losses == whole.losses


def fingerprint(run):
    return [(step["loss"], step["grad_norm"]) for step in run.steps]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_all_ranks_follow_the_recorded_product(workspace, precision):
    settings = STATED | {"train.precision": precision, "pipeline.stages": 2}
    cache = workspace.folder / "cache"

    def train(name, gemm, ranks=None):
        env = {"ACTORPP_CACHE": str(cache), "ACTORPP_CPU_GEMM": gemm}
        return workspace.train(settings, name=name, ranks=ranks, env=env)

    forced = {gemm: train(gemm, gemm) for gemm in ("own", "libtorch")}
    assert fingerprint(forced["own"]) != fingerprint(forced["libtorch"])
    rounding = 1e-5 if precision == "fp32" else 1e-3
    assert forced["own"].losses == pytest.approx(forced["libtorch"].losses, rel=rounding)
    assert not list(cache.glob("*.gemm"))

    train("timed", "auto")
    records = list(cache.glob("*.gemm"))
    assert records
    for gemm, expected in forced.items():
        for record in records:
            record.write_text(gemm)
        assert fingerprint(train(f"recorded-{gemm}", "auto", ranks=2)) == fingerprint(expected)


def test_a_cache_that_cannot_keep_the_timing_gives_a_warning(workspace):
    (file := workspace.folder / "a-file").touch()
    run = workspace.train(STATED, env={"ACTORPP_CACHE": str(file), "ACTORPP_CPU_GEMM": "auto"})
    assert "own matrix product untimed" in run.outcome.stderr
    assert "set ACTORPP_CACHE" in run.outcome.stderr


def test_an_unknown_product_is_refused(workspace):
    run = workspace.train(STATED, ranks=2, env={"ACTORPP_CPU_GEMM": "mkl"}, status=2)
    assert run.outcome.stderr.count('ACTORPP_CPU_GEMM is "mkl"; use') == 1
