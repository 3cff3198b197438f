"""Runs actorpp and torch.distributed.pipelining in turn, and prints the ratios.

Each side tries its settings once. The fastest of each then run in turn again, --repeats times.
Both compute on seq_len tokens a sample, so the ratio of tokens/s is that of the step times.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, field

from runner import BENCH, run_actorpp, topology

PEER = str(BENCH / "torch_pipeline.py")
OUR_SCHEDULES = ["1f1b", "zb-h1", "zbv", "auto"]
# Blocks per piece. The head costs about 0.7, 1.4 and 8 blocks in the three workloads.
PEER_SPLITS = {
    "tiny": {
        "1f1b": ["4,4", "5,3"],
        "gpipe": ["4,4"],
        "interleaved": ["2,2,2,2"],
        "zbv": ["2,2,2,2"],
    },
    "small": {
        "1f1b": ["5,3", "4,4"],
        "gpipe": ["5,3"],
        "interleaved": ["3,2,2,1"],
        "zbv": ["2,2,3,1", "3,2,2,1"],
    },
    "base": {
        "1f1b": ["19,11", "18,12"],
        "gpipe": ["19,11"],
        "interleaved": ["10,9,9,2"],
        "zbv": ["9,10,9,2"],
    },
}
# --quick: the peer's settings that have come first or close to it, as (schedule, compiled).
QUICK_PEER = {
    "tiny": [("1f1b", False), ("1f1b", True)],
    "small": [("1f1b", False), ("zbv", False), ("1f1b", True)],
    "base": [("1f1b", False), ("zbv", False)],
}
QUICK_SCHEDULES = ["1f1b", "zbv"]
# Steps that warm up, steps that are timed, and those timed with --quick.
STEPS = {"tiny": (2, 30, 20), "small": (2, 8, 5), "base": (1, 3, 2)}


@dataclass
class Figures:
    step_seconds: float
    first_step_seconds: float
    memory_mib: float  # the ranks' peaks, summed


@dataclass
class Setting:
    workload: str
    warmup: int
    steps: int
    schedule: str
    results: list[Figures] = field(default_factory=list, kw_only=True)

    def run(self) -> Figures | None:
        raise NotImplementedError

    def measure(self) -> None:
        if figures := self.run():
            self.results.append(figures)
            print(
                f"  {self!s:40} {figures.step_seconds:8.4f} s a step"
                f" {figures.memory_mib:6.0f} MiB  first step at {figures.first_step_seconds:.1f} s",
                flush=True,
            )

    def median(self, figure: str = "step_seconds") -> float:
        return float(statistics.median(getattr(result, figure) for result in self.results))


@dataclass
class Ours(Setting):
    stages: int = 2
    replicas: int = 1

    def __str__(self) -> str:
        return f"actorpp {self.schedule} {self.stages}x{self.replicas}"

    def run(self) -> Figures:
        chunks = tomllib.loads(topology(self.workload).read_text())["pipeline"]["chunks"]
        settings = {
            "pipeline.schedule": self.schedule,
            "pipeline.stages": self.stages,
            "pipeline.chunks": chunks // self.replicas,
            "train.steps": self.warmup + self.steps,
        }
        run = run_actorpp(self.workload, settings, ranks=self.stages * self.replicas)
        memory_mib = sum(run.of("end")[0]["peak_memory_bytes"]) / 2**20
        return Figures(run.step_seconds(self.warmup), run.first_step_seconds, memory_mib)


@dataclass
class Peer(Setting):
    split: str
    compiled: bool

    def __str__(self) -> str:
        return f"peer {self.schedule} {self.split} {'compiled' if self.compiled else 'eager'}"

    def run(self) -> Figures | None:
        workload = tomllib.loads(topology(self.workload).read_text())
        options = {
            "model": BENCH / "models" / self.workload,
            "pp": workload["pipeline"]["stages"],
            "microbatches": workload["pipeline"]["chunks"],
            "seq-len": workload["data"]["seq_len"],
            "schedule": self.schedule,
            "layers-per-stage": self.split,
            "warmup": self.warmup,
            "steps": self.steps,
        }
        command = [sys.executable, PEER]
        command += [f"--{name}={value}" for name, value in options.items()]
        command += ["--compile"] if self.compiled else []
        peer = subprocess.run(command, capture_output=True, text=True)
        if peer.returncode != 0:
            print(f"  {self!s:40} failed: {peer.stderr.strip().splitlines()[-1:]}", flush=True)
            return None
        result = json.loads(peer.stdout.splitlines()[-1])
        return Figures(result["step_s"], result["first_step_s"], result["rss_sum_mib"])


def peer_settings(args: argparse.Namespace, workload: str, steps: tuple[int, int]) -> list[Peer]:
    return [
        Peer(workload, *steps, schedule, split, mode == "compiled")
        for schedule, mode in itertools.product(args.peer_schedules, args.peer_modes)
        if not args.quick or (schedule, mode == "compiled") in QUICK_PEER[workload]
        for split in PEER_SPLITS[workload][schedule][: 1 if args.quick else None]
    ]


def fastest(settings: Sequence[Setting]) -> Setting | None:
    return min((one for one in settings if one.results), key=Setting.median, default=None)


def ratios(ours: Setting, peer: Setting) -> str:
    first = "first_step_seconds"
    return (
        f"| {ours.workload} | {ours}: {ours.median():.3f} s | {peer}: {peer.median():.3f} s "
        f"| {peer.median() / ours.median():.2f}x "
        f"| {ours.median('memory_mib') / peer.median('memory_mib'):.2f}x "
        f"| {ours.median(first):.1f} s, {peer.median(first):.1f} s |"
    )


def compare(args: argparse.Namespace, workload: str, steps: tuple[int, int]) -> list[str]:
    """Rows for the fastest against the fastest, and for 1F1B against 1F1B."""
    ours = [Ours(workload, *steps, schedule) for schedule in args.schedules]
    peers = peer_settings(args, workload, steps)
    for setting in filter(None, itertools.chain(*itertools.zip_longest(ours, peers))):
        setting.measure()

    best = fastest(ours), fastest(peers)
    for setting in filter(None, best * args.repeats):
        setting.measure()
    alike = tuple(fastest([s for s in side if s.schedule == "1f1b"]) for side in (ours, peers))
    return list(dict.fromkeys(ratios(mine, peer) for mine, peer in (best, alike) if mine and peer))


def oversubscription(repeats: int, steps: tuple[int, int]) -> list[str]:
    two, *eights = (Ours("small", *steps, "1f1b", *shape) for shape in [(2, 1), (4, 2), (8, 1)])
    for setting in [two, *eights] * max(repeats, 1):
        setting.measure()
    return [
        f"small on 8 ranks, {eight.stages} stages x {eight.replicas} replicas: "
        f"{eight.median() / two.median() - 1:+.1%} a step against 2 ranks"
        for eight in eights
    ]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    modes, schedules = ["eager", "compiled"], list(PEER_SPLITS["tiny"])
    add("--workloads", nargs="+", choices=list(STEPS), default=list(STEPS))
    add("--schedules", nargs="+", help=f"actorpp's; default: {' '.join(OUR_SCHEDULES)}")
    add("--peer-schedules", nargs="*", choices=schedules, default=schedules)
    add("--peer-modes", nargs="+", choices=modes, default=modes)
    add("--steps", type=int, help="timed steps a run; default: by workload")
    add("--repeats", type=int, help="further runs of the fastest; default: 2")
    add("--no-eight-ranks", action="store_true", help="leave out 8 ranks against 2 on small")
    add("--quick", action="store_true", help="the likely settings only, fewer steps, no repeats")
    args = parser.parse_args()
    args.schedules = args.schedules or (QUICK_SCHEDULES if args.quick else OUR_SCHEDULES)
    if args.repeats is None:
        args.repeats = 0 if args.quick else 2
    return args


def main() -> None:
    args = parse_arguments()
    # A first import compiles bytecode and fills the disk cache, which is not the peer's doing.
    subprocess.run([sys.executable, PEER, "--help"], stdout=subprocess.DEVNULL, check=True)
    rows, notes = [], []
    for workload in args.workloads:
        print(workload, flush=True)
        warmup, full, quick = STEPS[workload]
        steps = warmup, args.steps or (quick if args.quick else full)
        rows += compare(args, workload, steps)
        if workload == "small" and not args.no_eight_ranks:
            notes += oversubscription(args.repeats, steps)
    print(
        "\n| Workload | Our step | The peer's | Tokens/s | Peak memory | First step: ours, peer |"
    )
    print("|---|---|---|---|---|---|", *rows, "", *notes, sep="\n")


if __name__ == "__main__":
    main()
