"""The example topologies for other trainers' settings: checked at full size, run at toy size."""

import json
import re
import tomllib

import pytest

from program import ROOT, Run

NAMES = ["llama-pp-ddp-lora", "sharded-logits-eval", "fp8-pipeline", "t5-device-map"]
NAMES += [f"qwen2-{size}-{plugin}" for size in ("7b", "72b") for plugin in ("hybrid", "gemini")]
DECODER = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 8}
DECODER |= {"num_attention_heads": 8, "num_key_value_heads": 4}
T5 = {"d_model": 32, "d_ff": 48, "d_kv": 8, "num_heads": 4}
MOST_EMULATED_GPUS = 4  # an emulated run takes several times as long


def example(name):
    """Its path, and the ranks that its comment gives."""
    path = ROOT / f"examples/{name}.toml"
    (ranks,) = re.findall(rf"actorpp check examples/{name}.toml -n (\d+)", path.read_text())
    return path, int(ranks)


def flags(settings):
    return [word for item in settings.items() for word in ("--set", "{}={}".format(*item))]


@pytest.mark.parametrize("name", NAMES)
def test_fits_at_full_size(workspace, name):
    path, ranks = example(name)
    answer = workspace.actorpp("check", path, "-n", ranks, "--json").json()
    assert answer["fits"] is True
    assert len(answer["workers"]) == ranks
    assert (answer["offload"]["optimizer"] > 0) == ("gemini" in name)


@pytest.mark.parametrize("name", NAMES)
def test_runs_at_toy_size(workspace, name):
    """With every worker of the full size, against one worker in fp32."""
    path, ranks = example(name)
    full = workspace.actorpp("check", path, "-n", ranks, "--json").json()
    sizes = (T5 if name.startswith("t5") else DECODER) | {"vocab_size": 256}
    toy = {f"model.config.{key}": value for key, value in sizes.items()}
    toy |= {"data.seq_len": 8, "train.steps": 2, "train.batch_size": max(4, full["replicas"])}
    toy |= {"checkpoint.every": 0, "output.export": "false"}

    def losses(topology, settings, folder):
        if "eval" not in name:
            workspace.actorpp("run", topology, *flags(toy | settings | {"output.dir": folder}))
            return Run(topology, workspace.folder / folder).losses
        text = workspace.folder / "text.txt"
        text.write_text((ROOT / "examples/data/lighthouse.txt").read_text()[:64])
        settings = toy | settings | {"data.eval": text}
        workspace.actorpp("eval", topology, "--predictions", folder, *flags(settings))
        lines = (workspace.folder / folder).read_text().splitlines()
        return [json.loads(line)["loss"] for line in lines]

    tables = tomllib.loads(path.read_text())
    plain = {f"model.config.{key}": value for key, value in tables["model"]["config"].items()}
    plain |= {f"model.lora.{key}": value for key, value in tables["model"].get("lora", {}).items()}
    one_worker = workspace.prepare(plain | {"data.train": "random"}, "plain").topology
    expected = losses(one_worker, {}, "one")
    assert len(expected) >= 2

    if ranks <= MOST_EMULATED_GPUS:
        workspace.use_gpus(ranks)
    where = {"pipeline.device": workspace.device, "parallel.replicas": full["replicas"]}
    assert losses(path, where, "all") == pytest.approx(expected, rel=0.01)
