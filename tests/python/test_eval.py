"""`actorpp eval`, and evaluation during training."""

import pytest

from layouts import layout, on_ranks


def with_eval(oracle, workspace, model, settings):
    """Five samples, which neither the replicas nor the batch divide."""
    samples = oracle.samples(model, count=5, seed=1)
    settings = settings | {"data.eval": workspace.write_jsonl("eval.jsonl", samples).name}
    return oracle.settings(workspace, model, settings), samples


def assert_figures(event, expected):
    assert {key: event[key] for key in expected} == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("model", ["llama-tied", "gpt2", "t5"])
@pytest.mark.parametrize(
    ("settings", "ranks"), [on_ranks(None), on_ranks(4, stages=2, replicas=2, schedule="zbv")]
)
def test_eval_of_the_source(oracle, workspace, model, settings, ranks):
    settings, samples = with_eval(oracle, workspace, model, settings | {"train.batch_size": 4})
    run = workspace.prepare(settings)
    event = workspace.actorpp("eval", run.topology, "--json", ranks=ranks).json()
    assert_figures(event, oracle.evaluate(oracle.load(model), samples))
    assert not run.dir.exists()


@pytest.mark.parametrize("checkpoint_every", [0, 100], ids=["model", "checkpoint"])
def test_eval_after_training_uses_the_runs_weights(oracle, workspace, checkpoint_every):
    samples = oracle.samples("qwen2")
    settings = {"data.eval": "train.jsonl", "checkpoint.every": checkpoint_every}
    settings |= {"train.steps": 8, "optimizer.lr": 0.3} | layout(2, 2)
    run = workspace.train(oracle.settings(workspace, "qwen2", settings), ranks=2)
    expected = oracle.evaluate(oracle.load("qwen2", run.model), samples)
    assert 0 < expected["accuracy"] < 1
    (event,) = run.events("eval")
    assert_figures(event, expected | {"step": 8})
    later = workspace.actorpp("eval", run.topology, "--json", "--set", "pipeline.stages=3")
    assert_figures(later.json(), expected)


def test_evaluating_leaves_training_with_dropout_alone(oracle, workspace):
    settings = layout(2, 2) | {"model.config.resid_pdrop": 0.5, "train.steps": 5}
    settings, samples = with_eval(oracle, workspace, "gpt2", settings)
    never = workspace.train(settings | {"data.eval": None}, name="never", ranks=2)
    often = workspace.train(settings | {"train.eval_every": 2}, name="often", ranks=2)
    assert often.losses == never.losses
    assert [event["step"] for event in often.events("eval")] == [2, 4, 5]
    final = oracle.evaluate(oracle.load("gpt2", often.model), samples)
    assert_figures(often.events("eval")[-1], final)
