"""The optimizers and rate schedules compute what torch.optim and transformers compute."""

import pytest

from layouts import layout
from program import TINY

ADAMW = {"name": "adamw", "lr": 0.01}


def optimizer(options):
    return {f"optimizer.{key}": value for key, value in options.items()}


@pytest.mark.parametrize(
    "options",
    [
        {"momentum": 0.9},
        {"weight_decay": 0.1},
        {"weight_decay": 0.1, "decay_vectors": True, "momentum": 0.5},
        {"clip_norm": 1.0},
        {"clip_norm": 4.2},  # clips some steps and not others
        # Adam divides by the gradient's size. Eps keeps one that is only rounding from counting.
        # At 1e-5, unclipped, PyTorch's own fp32 is off by half of the tolerance.
        ADAMW | {"eps": 1e-4},
        ADAMW | {"eps": 1e-3, "betas": [0.5, 0.8], "weight_decay": 0.3},
        ADAMW | {"eps": 1e-5, "weight_decay": 0.3, "decay_vectors": True, "clip_norm": 1.0},
    ],
    ids=str,
)
def test_update_rule(oracle, workspace, options):
    oracle.check(workspace, "llama-tied", layout(2, 2) | optimizer(options), ranks=2)


@pytest.mark.parametrize("warmup_steps", [0, 2])
@pytest.mark.parametrize(
    "options",
    [
        {"schedule": "constant"},
        {"schedule": "linear"},
        {"schedule": "cosine"},
        {"schedule": "step", "step_size": 2, "gamma": 0.5},
        {"schedule": "cosine", "min_lr": 0.01},
        {"schedule": "linear", "min_lr": 0.02, "decay_steps": 5},
        {"schedule": "wsd", "min_lr": 0.01, "decay_steps": 3},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_rate_schedule(oracle, workspace, options, warmup_steps):
    settings = optimizer(options | {"warmup_steps": warmup_steps})
    oracle.check(workspace, "llama-tied", settings | {"train.steps": 7, "train.batch_size": 2})


def test_the_step_schedule_stops_at_min_lr(workspace):
    options = {"schedule": "step", "step_size": 1, "gamma": 0.5, "lr": 0.08, "min_lr": 0.03}
    run = workspace.train(TINY | optimizer(options) | {"train.steps": 4})
    assert [step["lr"] for step in run.steps] == [0.08, 0.04, 0.03, 0.03]


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"schedule": "wsd"}, "needs optimizer.decay_steps"),
        ({"min_lr": 1e-5}, 'the "constant" schedule has no use for it'),
        ({"schedule": "cosine", "min_lr": 1}, "is above optimizer.lr"),
        ({"schedule": "linear", "decay_steps": 2, "warmup_steps": 2}, "within the 2 warmup_steps"),
    ],
)
def test_a_decay_without_meaning_is_refused(workspace, options, problem):
    assert problem in workspace.train(TINY | optimizer(options), status=2).outcome.stderr
