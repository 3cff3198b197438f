"""Measures actorpp beside its peers and against the machine's ceiling, and prints Markdown.

Progress goes to standard error. docs/performance.md has the method.
"""

import argparse
import json
import os
import re
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import layouts
import limits
import races
import tables
from runner import Effort

ROWS = {workload: races.race(workload) for workload in tables.WORKLOADS} | {
    "layouts": layouts.measure,
    "launch": races.launch,
    "overhead": limits.overhead,
    "growth": limits.growth,
    "windows": limits.windows,
    "crowding": limits.crowding,
}
BEGIN, END = "<!-- results begin -->", "<!-- results end -->"
RESULTS = re.compile(f"{BEGIN}\n.*{END}", re.DOTALL)


class Log:
    """Every measurement so far, also in a file, so that a run that is cut short keeps them."""

    def __init__(self, path: Path) -> None:
        self.entries: list[dict[str, Any]] = []
        self._path = path
        self._began = time.monotonic()

    def record(self, row: str, **figures: object) -> None:
        self.entries.append({"row": row, **figures})
        self._path.write_text(json.dumps(self.entries, indent=1) + "\n")
        elapsed = time.monotonic() - self._began
        print(f"{elapsed:5.0f} s  {json.dumps(self.entries[-1])}", file=sys.stderr, flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--rows", "--workloads", nargs="+", choices=list(ROWS), default=list(ROWS))
    add("--steps", type=int, help="timed steps of a run beside a peer; default: by workload")
    add("--repeats", type=int, help="runs of each side; default: 3")
    add("--no-compile", action="store_true", help="do not try the peers with torch.compile")
    add("--quick", action="store_true", help="no search for a peer's setting; few steps, one run")
    add("--json", type=Path, default=limits.BUILD / "bench.json", help="for every measurement")
    add("--print", nargs="+", type=Path, metavar="JSON", help="only print earlier runs' tables")
    add("--page", type=Path, help="also put the tables between this page's two result markers")
    args = parser.parse_args()
    if args.page and not (args.page.is_file() and RESULTS.search(args.page.read_text())):
        parser.error(f"{args.page} has no lines {BEGIN} and {END}")
    for name in "steps", "repeats":
        if (count := getattr(args, name)) is not None and count < 1:
            parser.error(f"--{name} is {count}; give 1 or more")
    return args


def measure(args: argparse.Namespace) -> list[dict[str, Any]]:
    repeats = args.repeats or (1 if args.quick else 3)
    effort = Effort(args.quick, repeats, args.steps, not args.no_compile)
    limits.build_programs()
    # The peers take two threads, and our default layout would take every core.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: limits.CORES])
    log = Log(args.json)
    limits.machine(partial(log.record, "machine"))
    for index, row in enumerate(args.rows):
        # A machine's speed wanders, and the ceiling is the best of several looks.
        if index == 0 or row in tables.WORKLOADS:
            limits.ceiling(partial(log.record, "ceiling"))
        ROWS[row](effort, partial(log.record, row))
    return log.entries


def main() -> None:
    args = parse_arguments()
    if args.print:
        entries = [one for path in args.print for one in json.loads(path.read_text())]
    else:
        entries = measure(args)
    text = tables.markdown(entries)
    print(text)
    if args.page:
        results = f"{BEGIN}\n\n{text}\n\n{END}"
        args.page.write_text(RESULTS.sub(lambda _: results, args.page.read_text()))


if __name__ == "__main__":
    main()
