"""Packs of whole records, mixtures of sources, and what is held out."""

import collections
import random

import pytest

from layouts import layout, on_ranks
from program import TINY
from samples import decoder_sample


def shown(workspace, settings, *more):
    topology = workspace.prepare(settings).topology
    return workspace.actorpp("data", topology, "--json", "--samples", 10_000, *more).json()


def texts_of(data):
    return ["".join(run["text"] for run in each) for pack in data["first_samples"] for each in pack]


@pytest.mark.parametrize(
    ("model", "where", "ranks"),
    [
        ("llama", layout(2, 2, chunks=2), 2),
        ("gpt2", layout(1, tensor=2, sequence=2, sequence_mode=["ring", "ring_attn"]), None),
        ("qwen3.5-moe", layout(1, 2, expert=2) | {"moe.balance": "sample"}, None),
        ("t5", layout(2), None),
    ],
)
def test_a_packed_step_is_the_unpacked_step(oracle, workspace, model, where, ranks):
    samples = oracle.samples(model)
    plain = where | {"data.seq_len": 32, "train.batch_size": len(samples), "train.steps": 2}
    plain = oracle.settings(workspace, model, plain)
    packs = shown(workspace, plain | {"data.pack": True})["samples"]
    assert packs < len(samples) / 2
    unpacked = oracle.check(workspace, model, plain, ranks=ranks)
    packed = workspace.train(plain | {"data.pack": True, "train.batch_size": packs}, name="packed")
    trainings = [oracle.training(model, run) for run in (packed, unpacked)]
    oracle.assert_same_training(*trainings, oracle.weights(model))


@pytest.mark.parametrize(("where", "ranks"), [on_ranks(2, stages=2, tensor=2)])
def test_on_the_emulated_gpu(oracle, workspace, where, ranks):
    workspace.use_gpus(4)
    settings = where | {"data.pack": True, "data.seq_len": 40, "train.batch_size": 2}
    oracle.check(workspace, "qwen2", settings, ranks=ranks)


def test_packs_are_full_and_never_overfull(workspace):
    draw = random.Random(0)
    lengths = [min(2048, int(draw.lognormvariate(5, 0.4))) for _ in range(1000)]
    file = workspace.write_jsonl("a.jsonl", [decoder_sample(n, 1, draw) for n in lengths])
    settings = {"data.train": file, "data.seq_len": 2048, "model.config.vocab_size": 259}
    data = shown(workspace, TINY | settings | {"data.pack": True})
    packed = [
        [sum(len(run["token_ids"]) for run in each) for each in pack]
        for pack in data["first_samples"]
    ]
    assert sorted(length for pack in packed for length in pack) == sorted(lengths)
    assert max(map(sum, packed)) <= 2048
    assert data["used"] == sum(lengths) / (2048 * len(packed)) > 0.98


def sources(workspace, **weights):
    return [
        {
            "path": workspace.write_jsonl(
                f"{name}.jsonl", [{"text": f"{name}{n}"} for n in range(40)]
            )
        }
        | {"weight": weight}
        for name, weight in weights.items()
    ]


def test_every_stretch_has_the_mixture(workspace):
    texts = texts_of(shown(workspace, TINY | {"data.train": sources(workspace, a=1, b=6, c=3)}))
    for first in range(len(texts) - 20):
        drawn = collections.Counter(text[0] for text in texts[first : first + 20])
        assert [drawn[name] for name in "abc"] == pytest.approx([2, 12, 6], abs=1)
    # A source repeats only once it is used up.
    of_b = [text for text in texts if text[0] == "b"]
    assert len(set(of_b[:40])) == 40 and of_b[:32] != of_b[40:]


@pytest.mark.parametrize("pack", [False, True])
def test_what_is_held_out_is_never_trained_on(workspace, pack):
    files = [each["path"] for each in sources(workspace, a=1, b=1)]
    settings = TINY | {"data.train": files, "data.eval_fraction": 0.1, "data.pack": pack}
    trained, held = (texts_of(shown(workspace, settings, *more)) for more in ([], ["--eval"]))
    assert sorted(trained + held) == sorted(f"{name}{n}" for name in "ab" for n in range(40))
    assert collections.Counter(text[0] for text in held) == {"a": 4, "b": 4}
    assert texts_of(shown(workspace, settings | {"train.seed": 5}, "--eval")) == held


def test_a_packed_mixture_with_dropout_resumes_to_the_bit(workspace):
    settings = (
        TINY | layout(2, 2) | {"data.train": sources(workspace, a=1, b=2.5), "data.pack": True}
    )
    settings |= {"data.eval_fraction": 0.1, "model.config.attention_dropout": 0.2, "train.steps": 5}
    whole = workspace.train(settings, name="whole")
    workspace.train(settings | {"train.steps": 2})
    run = workspace.train(settings)
    assert run.losses == whole.losses and run.events("eval")[-1] == whole.events("eval")[-1]
    other = workspace.train(settings | layout(1, tensor=2), name="other")
    assert other.losses == pytest.approx(whole.losses, rel=1e-5)
    settings["data.train"][0]["weight"] = 2
    assert "data.train" in workspace.train(settings | {"train.steps": 6}, status=2).outcome.stderr
