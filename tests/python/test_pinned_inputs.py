"""A run keeps to what it started with, and its checkpoint needs nothing else."""

import json
import shutil

import pytest

from layouts import AS_EVAL_RUNS
from long_runs import assert_identical
from program import ROOT, Run
from tiny_tokenizers import TEMPLATES, save_tokenizer, untagged

CHATS = [
    {"messages": [{"role": "user", "content": "it's"}, {"role": "assistant", "content": word}]}
    for word in ("quick", "the 2024", "語")
]


def test_a_run_outlasts_its_source_its_cache_and_its_day(oracle, workspace):
    source = shutil.copytree(oracle.folder("qwen2"), workspace.folder / "base")
    save_tokenizer(source, template=untagged(TEMPLATES["dated"]))
    data = workspace.write_jsonl("chat.jsonl", CHATS).name
    settings = {"model.source": "base", "model.config.vocab_size": 330, "data.seq_len": 64}
    settings |= {"data.train": data, "data.eval": data, "train.batch_size": 2, "train.steps": 4}
    settings |= AS_EVAL_RUNS
    today = {"TZ": "WEST+12"}
    unbroken = workspace.train(settings, name="unbroken", env=today)
    workspace.train(settings | {"train.steps": 2}, env=today)
    shutil.rmtree(source)

    tomorrow = {"TZ": "EAST-12", "ACTORPP_CACHE": str(workspace.folder / "empty")}
    run = workspace.train(settings, env=tomorrow)
    assert_identical(run, unbroken)
    for named in (run.topology, run.dir, run.dir / "checkpoints/step-4"):
        event = workspace.actorpp("eval", named, "--json", env=tomorrow).json()
        assert event == unbroken.events("eval")[-1]
    earlier = workspace.actorpp("eval", run.dir / "checkpoints/step-2", "--json", env=tomorrow)
    assert earlier.json() == run.events("eval")[0]


def test_a_topology_finds_the_run_beside_it_or_says_that_there_is_none(oracle, workspace):
    settings = oracle.settings(workspace, "qwen2", {"data.eval": "train.jsonl"} | AS_EVAL_RUNS)
    run = workspace.prepare(settings)
    assert "nothing has been trained" in workspace.actorpp("eval", run.topology).stderr
    workspace.train(settings)
    workspace.folder = workspace.folder / "elsewhere"
    workspace.folder.mkdir()
    assert [workspace.actorpp("eval", run.topology, "--json").json()] == run.events("eval")


def test_generate_says_why_its_text_is_empty(oracle, workspace):
    source = shutil.copytree(oracle.folder("qwen2"), workspace.folder / "base")
    save_tokenizer(source, template=untagged(TEMPLATES["plain"]))
    data = workspace.write_jsonl("end.jsonl", [{"prompt": "the", "completion": ""}]).name
    settings = {"model.source": "base", "model.config.vocab_size": 330, "data.train": data}
    run = workspace.train(settings | {"train.steps": 20, "optimizer.lr": 0.01})
    said = workspace.actorpp("generate", run.model, "--prompt", "the")
    assert said.stdout == "\n" and "an end token first" in said.stderr and "--chat" in said.stderr


@pytest.mark.parametrize("has_source", [True, False])
def test_a_released_run_goes_on_with_its_own_tokens(workspace, has_source):
    """The first release trained two steps here, and losses.json has all that it would have."""
    shutil.copytree(
        ROOT / "tests/store/fixtures/conversion-1", workspace.folder, dirs_exist_ok=True
    )
    run = Run(workspace.folder / "tiny.toml", workspace.folder / "out")
    if not has_source:
        shutil.rmtree(workspace.folder / "tokenizer")
    (run.model / "README.md").write_text("card")
    for steps in (3, 5):
        said = workspace.actorpp("run", run.topology, "--set", f"train.steps={steps}").stderr
        assert said.count("tokens that it started with") == 1
    expected = json.loads((workspace.folder / "losses.json").read_text())
    assert run.losses == pytest.approx(expected, rel=1e-5)
    assert (run.model / "README.md").exists() and not list(run.model.glob("before-*"))
    if has_source:
        workspace.actorpp("run", run.topology, "--overwrite")
        assert run.losses[0] != pytest.approx(expected[0], rel=1e-3)
