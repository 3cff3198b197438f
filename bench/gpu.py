"""Times a Llama of 1.5B parameters on one GPU beside PyTorch, and judges the H100's targets."""

import argparse
import json
import os
import sys
import tomllib
from dataclasses import replace
from typing import Any

import torch

from gpu_peer import WARM_UP_STEPS, Workload, step_seconds
from runner import BENCH, run_actorpp, topology

# Dense bf16, by the first part of the GPU's name that matches.
PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200": 989, "A100": 312}
SMALL = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4, "vocab_size": 256}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2}


def read_workload(device: str) -> tuple[Workload, dict[str, object]]:
    """With the settings that make actorpp's the same."""
    given = tomllib.loads(topology("gpu").read_text())
    changes = SMALL if device == "cpu" else {}
    config = json.loads((BENCH / "models/llama-1.5b/config.json").read_text()) | changes
    seq_len = 16 if device == "cpu" else given["data"]["seq_len"]
    train, chunks = given["train"], given["pipeline"]["chunks"]
    settings: dict[str, object] = {f"model.config.{key}": value for key, value in changes.items()}
    settings |= {"pipeline.device": device, "data.seq_len": seq_len}
    return Workload(config, device, seq_len, train["batch_size"], chunks, train["steps"]), settings


def flops_a_token(config: dict[str, Any], seq_len: int) -> float:
    """Forward and backward. Attention counts only its causal half."""
    width = config["hidden_size"]
    key_width = width * config["num_key_value_heads"] // config["num_attention_heads"]
    block = width * (2 * width + 2 * key_width + 3 * config["intermediate_size"] + seq_len)
    return 6.0 * float(config["num_hidden_layers"] * block + width * config["vocab_size"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    device = parser.parse_args().device
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
    os.environ["CUDA_VISIBLE_DEVICES"] = visible.partition(",")[0]
    work, settings = read_workload(device)
    tokens = work.batch_size * work.seq_len
    name = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    print(f"{name}, {tokens} tokens a step")

    def report(label: str, seconds: float) -> float:
        print(f"  {label:26}{seconds:9.4f} s{tokens / seconds:12,.0f} tokens/s", flush=True)
        return seconds

    def ours(label: str, changes: dict[str, object]) -> float:
        run = run_actorpp("gpu", settings | changes, ranks=1)
        return report(f"actorpp {label}", run.step_seconds(WARM_UP_STEPS))

    bf16 = ours("bf16", {})
    staged = ours("bf16, 4 stages", {"pipeline.stages": 4, "pipeline.chunks": 2 * work.chunks})
    has_fp8 = device == "cpu" or torch.cuda.get_device_capability() >= (8, 9)
    fp8 = ours("fp8", {"train.precision": "fp8"}) if has_fp8 else None
    # Its fp32 logits leave eager PyTorch room for only half of our microbatch.
    report("PyTorch eager", step_seconds(replace(work, chunks=2 * work.chunks), compiled=False))
    torch.cuda.empty_cache()
    compiled = report("PyTorch compiled", step_seconds(work, compiled=True))

    peak = next((tflops for part, tflops in PEAK_TFLOPS.items() if part in name), None)
    tflops = flops_a_token(work.config, work.seq_len) * tokens / bf16 / 1e12
    targets = [
        ("speed over PyTorch compiled", compiled / bf16, 1.15),
        ("MFU", tflops / peak if peak else None, 0.55),
        ("fp8's speed over our bf16", bf16 / fp8 if fp8 else None, 1.2),
        ("4 stages' speed over 1", bf16 / staged, 1 / 1.1),
    ]
    print("Targets, which are set for an H100:")
    missed = False
    for label, figure, least in targets:
        met = figure is not None and figure >= least
        verdict = "unknown" if figure is None else f"{figure:.3f}, {'met' if met else 'MISSED'}"
        print(f"  {label:28} at least {least:.2f}: {verdict}")
        missed |= not met
    sys.exit(1 if missed and "H100" in name else 0)


if __name__ == "__main__":
    main()
