"""Initial weights and dropout masks come from the seed, and never from the layout."""

import pytest

from layouts import layout
from program import TINY

DROPOUT = {
    "llama-tied": {"model.config.attention_dropout": 0.5},
    "gpt2": {f"model.config.{site}_pdrop": 0.5 for site in ["attn", "embd", "resid"]},
    # At 0.5 this model magnifies the rounding of fp32 sums to the size of the tolerance.
    "t5-gated": {"model.config.dropout_rate": 0.2},
    "qwen2": {"model.lora.dropout": 0.5},
}


@pytest.mark.parametrize("model", DROPOUT)
def test_dropout_is_the_same_on_any_layout(oracle, workspace, model):
    def train(name, settings, ranks=None):
        settings = oracle.settings(workspace, model, DROPOUT[model] | settings)
        return oracle.training(model, workspace.train(settings, name=name, ranks=ranks))

    start = train("start", {"train.steps": 1, "optimizer.lr": 0}).weights
    unsplit = train("unsplit", layout(chunks=1))
    split = train("split", layout(2, 2, chunks=3, schedule="gpipe"), ranks=2)
    oracle.assert_same_training(split, unsplit, start)
    recomputed = train("recomputed", layout(2, chunks=8, schedule="zbv", recompute=True))
    oracle.assert_same_training(recomputed, unsplit, start)

    without = train("without", dict.fromkeys(DROPOUT[model], 0.0))
    assert without.steps[0]["grad_norm"] != pytest.approx(unsplit.steps[0]["grad_norm"], rel=1e-3)


def test_masks_differ_by_step_sample_and_seed(oracle, workspace):
    def losses(name, settings):
        settings |= DROPOUT["gpt2"] | {"optimizer.lr": 0}
        settings = oracle.settings(workspace, "gpt2", settings, oracle.samples("gpt2", count=1))
        return workspace.train(settings, name=name).losses

    alone = losses("alone", {"train.batch_size": 1})
    twice = losses("twice", {"train.batch_size": 2})
    reseeded = losses("reseeded", {"train.batch_size": 1, "train.seed": 1})
    assert len({round(loss, 5) for loss in alone + twice + reseeded}) == 9


def test_initial_weights_depend_on_the_seed_alone(oracle, workspace):
    def start(name, settings, ranks=None):
        settings = TINY | {"train.steps": 1, "optimizer.lr": 0} | settings
        return oracle.weights(None, workspace.train(settings, name=name, ranks=ranks).model)

    whole = start("whole", layout(1))
    for stages in (2, 4):
        split = start(f"split{stages}", layout(stages, 2), ranks=stages)
        assert [name for name in whole if not whole[name].equal(split[name])] == []

    reseeded = start("reseeded", {"train.seed": 1})
    matrices = [weight for weight in [*whole.values(), *reseeded.values()] if weight.dim() == 2]
    assert len({tuple(matrix[0, :4].tolist()) for matrix in matrices}) == len(matrices)
    assert all(matrix.std() == pytest.approx(0.02, rel=0.15) for matrix in matrices)
    assert all((weight == 1).all() for weight in whole.values() if weight.dim() == 1)
