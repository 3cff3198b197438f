"""`actorpp eval --predictions`."""

import json

import pytest
import torch

from layouts import layout
from samples import IGNORED

LAYOUTS = [
    ("llama-tied", layout(), None, 0),
    ("t5", layout(2, 2, tensor=2, schedule="zbv", zero=3), 4, 0),
    ("qwen2", layout(1, 3, tensor=2, sequence=2, sequence_mode=["ring", "ring_attn"]), 2, 0),
    ("gpt2", layout(2, 1, sequence=3, sequence_mode="all_to_all", chunks=3), None, 0),
    ("llama-pad", layout(2, 2, tensor=2, sequence_mode="split_gather"), 2, 8),
]


def expected_line(model, index, sample):
    ids = torch.tensor([sample["input_ids"]])
    labels = torch.tensor([sample.get("labels", sample["input_ids"])])
    targets = labels[0, 0 if model.config.is_encoder_decoder else 1 :]
    scored = targets != IGNORED
    line = {"index": index, "loss": None, "labels": targets[scored].tolist(), "predictions": []}
    if not scored.any():
        return line
    with torch.no_grad():
        output = model(input_ids=ids, labels=labels, use_cache=False)
    likeliest = output.logits[0, : len(targets)].argmax(-1)[scored].tolist()
    return line | {"loss": pytest.approx(output.loss.item(), rel=1e-4), "predictions": likeliest}


def prepare(oracle, workspace, model, where):
    """Seven samples in batches of four. One has nothing to score."""
    samples = oracle.samples(model, count=7, seed=1)
    samples[2]["labels"] = [IGNORED] * len(samples[2].get("labels", samples[2]["input_ids"]))
    settings = where | {"data.eval": workspace.write_jsonl("eval.jsonl", samples).name}
    settings = oracle.settings(workspace, model, settings | {"train.batch_size": 4})
    return workspace.prepare(settings).topology, samples


@pytest.mark.parametrize(("model", "where", "ranks", "gpus"), LAYOUTS)
def test_each_sample_once_and_in_order(oracle, workspace, model, where, ranks, gpus):
    if gpus:
        workspace.use_gpus(gpus)
    topology, samples = prepare(oracle, workspace, model, where)
    workspace.actorpp("eval", topology, "--predictions", "out.jsonl", ranks=ranks)
    lines = list(map(json.loads, (workspace.folder / "out.jsonl").read_text().splitlines()))
    unsplit = oracle.load(model)
    assert lines == [expected_line(unsplit, *each) for each in enumerate(samples)]


def test_only_earlier_predictions_are_replaced(oracle, workspace):
    topology, samples = prepare(oracle, workspace, "llama", layout(2))
    for _ in range(2):
        workspace.actorpp("eval", topology, "--predictions", "out.jsonl")
    assert len((workspace.folder / "out.jsonl").read_text().splitlines()) == len(samples)
    data = (workspace.folder / "eval.jsonl").read_text()
    refusals = {
        "eval.jsonl": "holds no predictions",
        ".": "is a folder",
        "a/b": "cannot be written",
    }
    for path, problem in refusals.items():
        outcome = workspace.actorpp("eval", topology, "--predictions", path, ranks=2, status=2)
        assert outcome.stderr.count(problem) == 1
    assert (workspace.folder / "eval.jsonl").read_text() == data
