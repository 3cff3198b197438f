"""compare.py's records as Markdown. A row that was not measured is left out."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from limits import CORES, GROWTH

WORKLOAD_TARGETS = {"tiny": 3, "small": 1.7, "base": 1.3, "gpt2": 1, "t5": 1, "lora": 1}
# Memory comes in pages of 2 MiB, and two runs of one job differ by a few.
SAME_MEMORY = 1.03

Row = list[str]


@dataclass
class Records:
    entries: list[dict[str, Any]]

    def __bool__(self) -> bool:
        return bool(self.entries)

    def where(self, **wanted: object) -> "Records":
        return Records([entry for entry in self.entries if wanted.items() <= entry.items()])

    def all(self, figure: str) -> list[Any]:
        return [entry[figure] for entry in self.entries]

    def median(self, figure: str) -> float:
        return float(statistics.median(self.all(figure)))


def table(head: Row, rows: list[Row]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in [head, *rows]]
    return "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:]]) if rows else ""


def short(value: float) -> str:
    return f"{value:#.3g}" if value < 99.95 else f"{value:.0f}"


def verdict(target: str, met: bool) -> str:
    return target if met else f"{target}: **missed**"


def step_time(runs: Records) -> str:
    seconds = runs.all("step_seconds")
    spread = f" ({min(seconds):#.3g} to {max(seconds):#.3g})" if len(seconds) > 1 else ""
    return f"{runs.median('step_seconds'):#.3g} s{spread}, {runs.all('setting')[0]}"


def race_rows(records: Records, gflops: float) -> Iterator[Row]:
    for workload, target in WORKLOAD_TARGETS.items():
        runs, peer = (records.where(row=workload, side=side) for side in ("ours", "peer"))
        for schedule in dict.fromkeys(runs.all("setting") if peer else []):
            ours = runs.where(setting=schedule)
            ideal_seconds = ours.median("flops") / (CORES * gflops * 1e9)
            our_seconds, peer_seconds = ours.median("step_seconds"), peer.median("step_seconds")
            ratio = peer_seconds / our_seconds
            yield [
                *(workload, step_time(ours), step_time(peer)),
                *(f"{ratio:.2f}x", verdict(f"{target}x", ratio >= target)),
                f"{ideal_seconds / our_seconds:.0%}, {ideal_seconds / peer_seconds:.0%}",
            ]


def below(what: str, value: float, limit: float, unit: str, note: str = "") -> Row:
    return [
        what,
        f"{short(value)}{unit}{note}",
        verdict(f"at most {limit:g}{unit}", value <= limit),
    ]


def limit_rows(records: Records) -> Iterator[Row]:
    if peer := records.where(row="base", side="peer"):
        ours = records.where(row="base", side="ours").median("memory_mib")
        theirs = peer.median("memory_mib")
        note = f" ({ours:.0f} against {theirs:.0f} MiB)"
        yield below("Peak memory on base, against the peer's", ours / theirs, 0.8, "x", note)
    if peer := records.where(row="launch", side="peer"):
        ours = records.where(row="launch", side="ours").median("seconds")
        note = f" (the peer: {peer.median('seconds'):.1f} s)"
        yield below("Launch to the end of the first step, on small", ours, 2, " s", note)
    if apart := records.where(row="overhead", ranks=2):
        within = records.where(row="overhead", ranks=1).median("action_seconds")
        yield below("An empty action, in one process", within * 1e6, 20, " us")
        yield below(
            "An empty action, between ranks", apart.median("action_seconds") * 1e6, 50, " us"
        )
        yield below("An idle rank's use of a core", apart.median("idle_share") * 100, 1, "%")
    for what, figure, measure, limit in [
        ("chunks", "seconds", "step time", GROWTH),
        ("chunks", "memory_mib", "peak memory", SAME_MEMORY),
        ("layers", "seconds", "step time", GROWTH),
        ("data", "seconds", "time to the first step", GROWTH),
    ]:
        if grown := records.where(row="growth", of=what, factor=GROWTH):
            start = records.where(row="growth", of=what, factor=1).median(figure)
            yield below(
                f"{GROWTH}x the {what}: {measure}", grown.median(figure) / start, limit, "x"
            )
    for stages, replicas in (4, 2), (8, 1):
        if eight := records.where(row="crowding", stages=stages):
            two = records.where(row="crowding", stages=2).median("step_seconds")
            what = f"8 ranks as {stages} stages x {replicas}, against 2: step time on small"
            yield [what, f"{eight.median('step_seconds') / two:.2f}x", ""]


def search_rows(records: Records) -> Iterator[Row]:
    for workload in WORKLOAD_TARGETS:
        tried = [
            f"{one['setting']}: "
            + ("failed" if "failure" in one else f"{one['step_seconds']:#.3g}")
            for one in records.where(row=workload, side="search").entries
        ]
        if tried:
            yield [workload, "; ".join(tried)]


def markdown(entries: list[dict[str, Any]]) -> str:
    records = Records(entries)
    if not (ceilings := records.where(row="ceiling")):
        return ""
    ours, libtorch, fma = (max(ceilings.all(name)) for name in ("ours", "libtorch", "fma"))
    gflops = max(ours, libtorch)
    race_head = ["Workload", "Our step", "The peer's fastest", "Tokens/s", "Target"]
    parts = [
        f"The GEMM ceiling is {gflops:.0f} GFLOP/s a core: our product reaches {ours:.0f} and "
        f"LibTorch's {libtorch:.0f}, where the FMA units give {fma:.0f}.",
        table([*race_head, "Share of the ceiling: ours, peer"], list(race_rows(records, gflops))),
        table(["Measure", "Result", "Target"], list(limit_rows(records))),
        table(["Workload", "The peer's settings tried, in s a step"], list(search_rows(records))),
    ]
    return "\n\n".join(filter(None, parts))
