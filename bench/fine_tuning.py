"""Measures examples/gsm8k.toml beside TRL with PEFT at its fastest setting, and prints Markdown.

Progress goes to standard error. docs/performance.md has the method.
"""

import argparse
import os
import statistics
import sys
import tomllib
from dataclasses import replace
from pathlib import Path

import limits
import trl_peer
from forks import PeerFailed, Turns
from runner import BENCH, run_actorpp
from tables import short, table
from trl_peer import Setting

TOPOLOGY = BENCH.parent / "examples/gsm8k.toml"
STATED = tomllib.loads(TOPOLOGY.read_text())
EAGER = [Setting(True, 4), Setting(True, 1), Setting(False, 5), Setting(False, 1)]
WARMUP = 1


def search(data: Path, compile_too: bool) -> dict[Setting, float]:
    """Each setting's tokens/s. The fastest eager one is also tried compiled, and in bf16."""
    rates: dict[Setting, float] = {}

    def attempt(setting: Setting) -> None:
        try:
            result = trl_peer.run(STATED, data, setting, Turns(WARMUP, 2))
        except PeerFailed as error:
            print(f"{setting}: {str(error).strip().splitlines()[-1]}", file=sys.stderr)
            return
        (rates[setting],) = result["tokens_per_second"]
        print(f"{setting}: {result}", file=sys.stderr)

    for setting in EAGER:
        attempt(setting)
    if not rates:
        sys.exit("every setting of TRL failed")
    fastest = max(rates, key=rates.__getitem__)
    # Without the CPU's own bf16 products, a step in bf16 takes minutes.
    if "avx512_bf16" in Path("/proc/cpuinfo").read_text():
        attempt(replace(fastest, bf16=True))
    if compile_too:
        attempt(replace(max(rates, key=rates.__getitem__), compiled=True))
    return rates


def spread(rates: list[float]) -> str:
    return f"{statistics.median(rates):.0f} ({min(rates):.0f} to {max(rates):.0f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="GSM8K's training set, as JSONL")
    parser.add_argument("--steps", type=int, default=3, help="timed steps of each turn")
    parser.add_argument("--repeats", type=int, default=3, help="turns of each side")
    parser.add_argument("--no-compile", action="store_true", help="do not try torch.compile")
    args = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: limits.CORES])
    tried = search(args.data, not args.no_compile)
    setting = max(tried, key=tried.__getitem__)
    settings = {
        "data.train": str(args.data.resolve()),
        "data.eval_fraction": 0,
        "train.steps": WARMUP + args.steps,
        "train.precision": "bf16" if setting.bf16 else "fp32",
        "checkpoint.every": 0,
        "output.export": False,
    }
    runs = []
    turns = Turns(
        WARMUP,
        args.steps,
        args.repeats,
        lambda: runs.append(run_actorpp(TOPOLOGY, settings, ranks=1)),
    )
    peer = trl_peer.run(STATED, args.data, setting, turns)

    rates = [run.of("end")[0]["input_tokens_per_second"] for run in runs]
    memory = max(run.memory_mib() for run in runs)
    speedup = statistics.median(rates) / statistics.median(peer["tokens_per_second"])
    rows = [
        ["actorpp", runs[0].layout(), spread(rates), short(memory)],
        ["TRL", str(setting), spread(peer["tokens_per_second"]), short(peer["memory_mib"])],
        ["Ratio", "", f"{speedup:.2f}x", f"{memory / peer['memory_mib']:.2f}x"],
    ]
    print(table(["Trainer", "Setting", "Tokens/s", "Peak MiB"], rows))
    print("\nTRL's settings, in tokens/s:", "; ".join(f"{k}: {v:.0f}" for k, v in tried.items()))


if __name__ == "__main__":
    main()
