"""Our default layout and each peer in turn. A brief search finds a peer's fastest setting."""

import json
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch_pipeline
import transformers_peer
from forks import PeerFailed, Result, Turns
from runner import BENCH, Effort, Record, read_topology, run_actorpp

# Schedules with their blocks per piece, the likeliest first. The head costs about 0.7, 1.4 and 8
# blocks in the three workloads.
PIPELINES = {
    "tiny": ["1f1b 4,4", "1f1b 5,3", "gpipe 4,4", "interleaved 2,2,2,2", "zbv 2,2,2,2"],
    "small": [
        *("1f1b 5,3", "1f1b 4,4", "gpipe 5,3", "interleaved 3,2,2,1"),
        *("zbv 2,2,3,1", "zbv 3,2,2,1"),
    ],
    "base": ["zbv 9,10,9,2", "interleaved 10,9,9,2", "1f1b 19,11", "gpipe 19,11"],
}
# Whole stages spare the most dispatch. On base that is nothing, and they take minutes to compile.
COMPILED_UNIT = {"tiny": "stages", "small": "stages", "base": "blocks"}
PLAIN_PASSES = [1, 4]
# "batched_mm" copies an expert's weights for each token, which no CPU's memory holds.
EXPERTS: dict[str, list[str | None]] = {"moe": ["grouped_mm", "eager"]}
# Steps that warm up, steps that the search times, and steps that a race times.
STEPS = {"tiny": (2, 8, 30), "small": (1, 3, 6), "base": (1, 1, 3)}
PLAIN_STEPS = (1, 1, 3)


@dataclass(frozen=True)
class Pipeline:
    workload: str
    schedule: str
    split: str
    compiled: bool = False
    ranks = 2

    def __str__(self) -> str:
        return f"{self.schedule} {self.split} {'compiled' if self.compiled else 'eager'}"

    @property
    def compiles(self) -> bool:
        """PyTorch's zero-bubble schedules do not support torch.compile."""
        return self.schedule != "zbv"

    def arguments(self) -> list[str]:
        stated = read_topology(self.workload)
        options = {
            "model": BENCH / "models" / self.workload,
            "pp": stated["pipeline"]["stages"],
            "microbatches": stated["pipeline"]["chunks"],
            "seq-len": stated["data"]["seq_len"],
            "schedule": self.schedule,
            "layers-per-stage": self.split,
        } | ({"compile": COMPILED_UNIT[self.workload]} if self.compiled else {})
        return [f"--{name}={value}" for name, value in options.items()]

    def run(self, turns: Turns) -> Result:
        return torch_pipeline.run(self.arguments(), turns)


@dataclass(frozen=True)
class Plain:
    workload: str
    passes: int
    compiled: bool = False
    experts: str | None = None  # transformers' experts_implementation
    ranks = 1

    @property
    def compiles(self) -> bool:
        """The loop over experts would be compiled again for each count of their tokens."""
        return self.experts != "eager"

    def __str__(self) -> str:
        passes = f"{self.passes} pass{'es' if self.passes > 1 else ''}"
        experts = f", {self.experts} experts" if self.experts else ""
        return f"{passes} {'compiled' if self.compiled else 'eager'}{experts}"

    def run(self, turns: Turns) -> Result:
        # Only on tiny does the time between blocks count.
        unit: transformers_peer.Compiled = "model" if self.workload == "tiny" else "blocks"
        compiled = unit if self.compiled else None
        return transformers_peer.run(self.workload, self.passes, compiled, self.experts, turns)


Peer = Pipeline | Plain


def pipelines(workload: str) -> list[Pipeline]:
    settings = map(str.split, PIPELINES[workload])
    return [Pipeline(workload, schedule, split) for schedule, split in settings]


def peers(workload: str) -> dict[str, Sequence[Peer]]:
    """Each peer's eager settings, the likeliest first."""
    plain = [
        Plain(workload, passes, experts=experts)
        for experts in EXPERTS.get(workload, [None])
        for passes in PLAIN_PASSES
    ]
    pipelined = {"pipelining": pipelines(workload)} if workload in PIPELINES else {}
    return {"transformers": plain, **pipelined}


def likeliest(eager: Sequence[Peer], compiled: bool) -> Peer:
    return replace(next(one for one in eager if one.compiles or not compiled), compiled=compiled)


def search(eager: Sequence[Peer], effort: Effort, record: Record, turns: Turns) -> Peer:
    seconds: dict[Peer, float] = {}

    def attempt(peer: Peer) -> None:
        try:
            (seconds[peer],) = peer.run(turns)["turns_s"]
            record(side="search", setting=str(peer), step_seconds=seconds[peer])
        except PeerFailed as error:
            record(side="search", setting=str(peer), failure=str(error).strip().splitlines()[-1])

    for peer in eager:
        attempt(peer)
    takers = [peer for peer in seconds if peer.compiles and effort.compile]
    takers.sort(key=seconds.__getitem__)
    # 1F1B's stages are the largest, so they may gain most.
    largest = [peer for peer in takers if isinstance(peer, Pipeline) and peer.schedule == "1f1b"]
    # Compiling keeps activations in the cache, which changes the best number of passes.
    plain = [peer for peer in takers if isinstance(peer, Plain)]
    for taker in dict.fromkeys([*takers[:1], *largest[:1], *plain]):
        attempt(replace(taker, compiled=True))
    if not seconds:
        sys.exit(f"every setting of the peer failed on {eager[0].workload}")
    return min(seconds, key=seconds.__getitem__)


def race_peer(eager: Sequence[Peer], effort: Effort, record: Record) -> None:
    workload = eager[0].workload
    warmup, search_steps, steps = STEPS.get(workload, PLAIN_STEPS)
    steps = effort.steps or (search_steps if effort.quick else steps)
    if effort.quick:
        peer = likeliest(eager, effort.compile)
    else:
        peer = search(eager, effort, record, Turns(warmup, search_steps))

    def our_turn() -> None:
        settings = {"train.steps": warmup + steps}
        run = run_actorpp(workload, settings, ranks=peer.ranks, stated_layout=False)
        figures = {"memory_mib": run.memory_mib(), "flops": run.step_flops()}
        record(side="ours", setting=run.layout(), step_seconds=run.step_seconds(warmup), **figures)

    result = peer.run(Turns(warmup, steps, effort.repeats, our_turn))
    memory_mib = result["rss_sum_mib"]
    for seconds in result["turns_s"]:
        record(side="peer", setting=str(peer), step_seconds=seconds, memory_mib=memory_mib)


def race(workload: str) -> Callable[[Effort, Record], None]:
    def measure(effort: Effort, record: Record) -> None:
        for name, eager in peers(workload).items():
            race_peer(eager, effort, partial(record, peer=name))

    return measure


def launch(effort: Effort, record: Record) -> None:
    """From a new process to the end of its first step. The peer is eager, which starts soonest."""
    for _ in range(effort.repeats):
        run = run_actorpp("small", {"train.steps": 2}, stated_layout=False)
        record(side="ours", seconds=run.first_step_seconds)
    command = [sys.executable, torch_pipeline.__file__, *pipelines("small")[0].arguments()]
    command += ["--warmup=0", "--steps=1"]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    record(side="peer", seconds=json.loads(output.splitlines()[-1])["first_step_s"])
