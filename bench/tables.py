"""compare.py's records as Markdown. A row that was not measured is left out."""

import itertools
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from layouts import LAUNCHES
from limits import CORES, GROWTH, WINDOWS

WORKLOADS = ["tiny", "small", "base", "gpt2", "t5", "lora", "moe", "hybrid"]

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


def step_time(runs: Records) -> str:
    seconds = runs.all("step_seconds")
    spread = f" ({min(seconds):#.3g} to {max(seconds):#.3g})" if len(seconds) > 1 else ""
    return f"{runs.median('step_seconds'):#.3g} s{spread}, {runs.all('setting')[0]}"


def races(records: Records) -> Iterator[tuple[Row, Records]]:
    """Each workload and peer, with their records."""
    for workload in WORKLOADS:
        row = records.where(row=workload)
        for peer in dict.fromkeys(row.all("peer")):
            yield [workload, peer], row.where(peer=peer)


def race_rows(records: Records, gflops: float) -> Iterator[Row]:
    for names, race in races(records):
        ours, peer = race.where(side="ours"), race.where(side="peer")
        if not peer:
            continue
        ideal_seconds = ours.median("flops") / (CORES * gflops * 1e9)
        our_seconds, peer_seconds = ours.median("step_seconds"), peer.median("step_seconds")
        yield [
            *(*names, step_time(ours), step_time(peer), f"{peer_seconds / our_seconds:.2f}x"),
            f"{ideal_seconds / our_seconds:.0%}, {ideal_seconds / peer_seconds:.0%}",
            f"{ours.median('memory_mib'):.0f}, {peer.median('memory_mib'):.0f}",
        ]


def layout_rows(records: Records) -> Iterator[Row]:
    for workload, (ranks, launch) in itertools.product(WORKLOADS, LAUNCHES.items()):
        runs = records.where(row="layouts", of=workload, ranks=ranks)
        if stated := runs.where(side="stated"):
            default = runs.where(side="default")
            excess = default.median("step_seconds") / stated.median("step_seconds") - 1
            yield [workload, launch, step_time(default), step_time(stated), f"{excess:+.1%}"]


def limit_rows(records: Records) -> Iterator[Row]:
    if peer := records.where(row="launch", side="peer"):
        ours = records.where(row="launch", side="ours").median("seconds")
        result = f"{short(ours)} s (pipelining, eager: {short(peer.median('seconds'))} s)"
        yield ["Launch to the end of the first step, on small", result]
    if apart := records.where(row="overhead", ranks=2):
        within = records.where(row="overhead", ranks=1)
        for where, runs in ("in one process", within), ("between ranks", apart):
            yield [f"An empty action, {where}", f"{short(runs.median('action_seconds') * 1e6)} us"]
        yield ["An idle rank's use of a core", f"{short(apart.median('idle_share') * 100)}%"]
    for what, figure, measure in [
        ("chunks", "seconds", "step time"),
        ("chunks", "memory_mib", "peak memory"),
        ("layers", "seconds", "step time"),
        ("data", "seconds", "time to the first step"),
    ]:
        if grown := records.where(row="growth", of=what, factor=GROWTH):
            start = records.where(row="growth", of=what, factor=1).median(figure)
            yield [f"{GROWTH}x the {what}: {measure}", f"{short(grown.median(figure) / start)}x"]
    for length, window in WINDOWS[1:]:
        if grown := records.where(row="windows", length=length, window=window):
            first_length, first_window = WINDOWS[0]
            first = records.where(row="windows", length=first_length).median("seconds")
            what = (
                f"A window of {window} in {length} tokens, against {first_window} in {first_length}"
            )
            yield [
                f"{what}: attention's time for a token",
                f"{short(grown.median('seconds') / first)}x",
            ]
    for stages, replicas in (4, 2), (8, 1):
        if eight := records.where(row="crowding", stages=stages):
            two = records.where(row="crowding", stages=2).median("step_seconds")
            what = f"8 ranks as {stages} stages x {replicas}, against 2: step time on small"
            yield [what, f"{eight.median('step_seconds') / two:.2f}x"]


def search_rows(records: Records) -> Iterator[Row]:
    ours = [([name, "actorpp"], records.where(row="layouts", of=name)) for name in WORKLOADS]
    for names, race in [*races(records), *ours]:
        tried = [
            f"{one['setting']}: "
            + ("failed" if "failure" in one else f"{one['step_seconds']:#.3g}")
            for one in race.where(side="search").entries
        ]
        if tried:
            yield [*names, "; ".join(tried)]


def markdown(entries: list[dict[str, Any]]) -> str:
    records = Records(entries)
    if not (ceilings := records.where(row="ceiling")):
        return ""
    ours, libtorch, fma = (max(ceilings.all(name)) for name in ("ours", "libtorch", "fma"))
    gflops = max(ours, libtorch)
    race_head = ["Workload", "Peer", "Our step", "The peer's step", "Our tokens/s over the peer's"]
    race_head += ["Share of the ceiling: ours, peer", "Peak MiB: ours, peer"]
    layout_head = ["Workload", "Launch", "Our default layout"]
    layout_head += ["The fastest stated layout", "The default's step against it"]
    machine = records.where(row="machine").entries[0]
    parts = [
        f"Measured on {CORES} cores ({machine['cpu']}, {machine['vectors']}), with PyTorch "
        f"{machine['torch']} and transformers {machine['transformers']}.",
        f"The GEMM ceiling is {gflops:.0f} GFLOP/s a core: our product reaches {ours:.0f} and "
        f"LibTorch's {libtorch:.0f}, where the FMA units give {fma:.0f}.",
        table(race_head, list(race_rows(records, gflops))),
        table(layout_head, list(layout_rows(records))),
        table(["Measure", "Result"], list(limit_rows(records))),
        table(["Workload", "Trainer", "Settings tried, in s a step"], list(search_rows(records))),
    ]
    return "\n\n".join(filter(None, parts))
