"""Runs whose every source of state matters: dropout, shuffling, a warm-up and Adam."""

import time

from program import TIME_LIMIT_SECONDS
from samples import SEQ_LEN, VOCAB_SIZE, ragged_samples

LLAMA = {"model_type": "llama", "hidden_size": 36, "intermediate_size": 43}
LLAMA |= {"num_hidden_layers": 4, "num_attention_heads": 6, "num_key_value_heads": 2}
LLAMA |= {"attention_dropout": 0.2}
GPT2 = {"model_type": "gpt2", "n_embd": 36, "n_layer": 4, "n_head": 3, "n_positions": 40}
T5 = {"model_type": "t5", "d_model": 36, "d_kv": 5, "d_ff": 43, "num_heads": 3, "num_layers": 2}
CONFIGS = {
    "llama": LLAMA,
    "qwen2": LLAMA | {"model_type": "qwen2", "tie_word_embeddings": True},
    "gpt2": GPT2,
    "t5": T5,
}
# For a run that a test ends itself.
ENDLESS = {"train.steps": 1_000_000}


def settings_for(workspace, family="llama", **config):
    data = workspace.write_jsonl(f"{family}.jsonl", ragged_samples(family == "t5"))
    config = CONFIGS[family] | {"vocab_size": VOCAB_SIZE} | config
    return {f"model.config.{key}": value for key, value in config.items()} | {
        "data.train": data.name,
        "data.seq_len": SEQ_LEN,
        "pipeline.stages": 2,
        "pipeline.chunks": 2,
        "train.steps": 6,
        "train.batch_size": 8,
        "train.threads": 1,
        "optimizer.lr": 0.003,
        "optimizer.warmup_steps": 10,
        "supervisor.rebalance": False,
    }


def wait_until(ready, process=None):
    deadline = time.monotonic() + TIME_LIMIT_SECONDS
    while not (result := ready()):
        assert not process or process.poll() is None, f"it ended with status {process.returncode}"
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


def start_endless(workspace, settings, *command, ranks=2):
    """A live run that has finished a step: the run, its process, and its ranks' ids."""
    run = workspace.prepare(settings | ENDLESS)
    earlier = len(run.events("step"))
    process = workspace.start(*(command or ["run"]), run.topology.name, ranks=ranks)
    wait_until(lambda: len(run.events("step")) > earlier, process)
    return run, process, run.events("start")[-1]["pids"]


def checkpoint_steps(run):
    return sorted(int(path.name[5:]) for path in run.dir.glob("checkpoints/step-*"))


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def assert_identical(run, other):
    def figures(of):
        return [(e["step"], e["loss"], e["grad_norm"], e["lr"], e["tokens"]) for e in of.steps]

    def weights(of):
        (file,) = of.model.glob("*.safetensors")
        return file.read_bytes()

    assert figures(run) == figures(other)
    assert weights(run) == weights(other)


def assert_resumes_exactly(workspace, settings, run, ranks=2):
    """Goes on from the newest checkpoint, past every step so far, as if never stopped."""
    settings = settings | {"train.steps": run.steps[-1]["step"] + 2, "supervisor.timeout": None}
    newest = checkpoint_steps(run)[-1]
    workspace.train(settings, ranks=ranks)
    assert run.events("resume")[-1]["step"] == newest
    assert not list(run.dir.glob("checkpoints/.*"))
    calm = settings | {"checkpoint.every": 0}
    assert_identical(run, workspace.train(calm, name="unbroken", ranks=ranks))
