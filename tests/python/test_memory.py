"""Memory as the kernel counts it: while weights load, and over a long run."""

import json
import math
import os

import psutil

from long_runs import checkpoint_steps, settings_for, start_endless, wait_until

SMOLLM2_SIZES = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "head_dim": 64}
TINY_SIZES = {"vocab_size": 16, "hidden_size": 18, "intermediate_size": 8, "head_dim": 2}


def write_zero_llama(folder, sizes):
    """30 blocks in bf16, in a sparse file that takes no room."""
    hidden, inner = sizes["hidden_size"], sizes["intermediate_size"]
    block = {"input_layernorm": [hidden], "post_attention_layernorm": [hidden]}
    block |= {f"self_attn.{name}_proj": [hidden, hidden] for name in "qo"}
    block |= {f"self_attn.{name}_proj": [hidden // 3, hidden] for name in "kv"}
    block |= {f"mlp.{name}_proj": [inner, hidden] for name in ("gate", "up")}
    block |= {"mlp.down_proj": [hidden, inner]}
    shapes = {"embed_tokens": [sizes["vocab_size"], hidden], "norm": [hidden]}
    shapes |= {f"layers.{at}.{name}": shape for at in range(30) for name, shape in block.items()}
    header, end = {}, 0
    for name, shape in shapes.items():
        offsets = [end, end := end + 2 * math.prod(shape)]
        header[f"model.{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": offsets}

    folder.mkdir()
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text)
    os.truncate(folder / "model.safetensors", 8 + len(text) + end)
    config = {"model_type": "llama", "num_hidden_layers": 30, "tie_word_embeddings": True}
    config |= {"num_attention_heads": 9, "num_key_value_heads": 3}
    (folder / "config.json").write_text(json.dumps(config | sizes))
    return folder


def test_loading_peaks_under_1_2_times_a_ranks_share(workspace):
    # One step of two tokens on frozen weights needs next to nothing but those weights.
    data = workspace.write_jsonl("two.jsonl", [{"input_ids": [1, 2]}])
    settings = {"model.lora.rank": 1, "data.train": data.name, "data.seq_len": 2}
    settings |= {"pipeline.stages": 4, "pipeline.layers": [4, 12, 12, 2], "checkpoint.every": 0}
    settings |= {"train.steps": 1, "train.batch_size": 1, "train.threads": 1}

    def train(name, sizes):
        source = write_zero_llama(workspace.folder / name, sizes)
        return workspace.train(settings | {"model.source": source}, name=name, ranks=4)

    runs = train("baseline", TINY_SIZES), train("large", SMOLLM2_SIZES)
    baselines, peaks = (run.events("end")[0]["peak_memory_bytes"] for run in runs)
    workers = workspace.actorpp("check", runs[1].topology, "-n", 4, "--json").json()["workers"]
    for worker, baseline, peak in zip(workers, baselines, peaks, strict=True):
        assert 0.8 < (peak - baseline) / (4 * worker["parameters"]) < 1.2


def test_memory_is_flat_over_2000_steps(workspace):
    settings = settings_for(workspace, num_hidden_layers=2) | {"train.batch_size": 2}
    settings |= {"data.eval": settings["data.train"], "train.eval_every": 100}
    settings |= {"checkpoint.every": 50, "output.trace": True}
    run, process, pids = start_endless(workspace, settings | {"supervisor.rebalance": True})

    def resident_bytes_at(step):
        wait_until(lambda: max(checkpoint_steps(run), default=0) >= step, process)
        return [psutil.Process(pid).memory_info().rss for pid in pids]

    early, late = resident_bytes_at(300), resident_bytes_at(2300)
    process.terminate()
    workspace.finish(process, 75)
    # 1 kB a step would show.
    assert all(after - before < 2_000_000 for before, after in zip(early, late, strict=True))
