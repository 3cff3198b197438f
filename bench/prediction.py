"""Prints what `actorpp simulate` predicts beside what `actorpp run` measures, in Markdown."""

import argparse
import json
import subprocess
import sys
from dataclasses import dataclass

from runner import ACTORPP, run_actorpp, topology

SCHEDULES = ["gpipe", "1f1b", "interleaved", "zb-h1", "zb-h2", "zbv", "dualpipev", "auto"]
ONE_STAGE: dict[str, object] = {
    "pipeline.stages": 1,
    "pipeline.schedule": "1f1b",
    "pipeline.chunks": 2,
}
# Each is for two workers.
LAYOUTS: dict[str, dict[str, object]] = {name: {"pipeline.schedule": name} for name in SCHEDULES}
LAYOUTS["tensor"] = ONE_STAGE | {"parallel.tensor": 2}
for mode in "split_gather", "ring":
    LAYOUTS[mode] = LAYOUTS["tensor"] | {"parallel.sequence_mode": mode}
for mode in "all_to_all", "ring_attn":
    LAYOUTS[mode] = ONE_STAGE | {"parallel.sequence": 2, "parallel.sequence_mode": mode}
for zero in 1, 2, 3:
    LAYOUTS[f"zero-{zero}"] = ONE_STAGE | {"parallel.replicas": 2, "parallel.zero": zero}
TIME_TARGET = 0.10
MEMORY_TARGET = 0.15


@dataclass
class Figures:
    step_seconds: float
    peak_memory_bytes: list[int]  # by rank


def predict(workload: str, layout: str) -> Figures:
    command = [str(ACTORPP), "simulate", str(topology(workload)), "-n", "2", "--json"]
    for key, value in LAYOUTS[layout].items():
        command += ["--set", f"{key}={value}"]
    answer = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    return Figures(answer["step_seconds"], answer["peak_memory_bytes"])


def measure(workload: str, layout: str, steps: int | None) -> Figures:
    length = {"train.steps": steps} if steps else {}
    run = run_actorpp(workload, {**LAYOUTS[layout], **length})
    fastest = min(step["seconds"] for step in run.of("step")[1:])
    return Figures(fastest, run.of("end")[-1]["peak_memory_bytes"])


def megabytes(figures: Figures) -> str:
    return ", ".join(f"{size / 1e6:.0f}" for size in figures.peak_memory_bytes)


def compare(workload: str, layout: str, steps: int | None, repeats: int) -> bool:
    """Prints one row, and says whether it meets both targets."""
    # In turns, so that a change in the machine's speed reaches both alike.
    pairs = [(predict(workload, layout), measure(workload, layout, steps)) for _ in range(repeats)]
    # Other work on the machine only ever adds time, and `simulate` leaves it out.
    predicted, measured = (
        min(side, key=lambda figures: figures.step_seconds) for side in zip(*pairs, strict=True)
    )
    time_error = predicted.step_seconds / measured.step_seconds - 1
    ranks = zip(predicted.peak_memory_bytes, measured.peak_memory_bytes, strict=True)
    memory_error = max((ours / real - 1 for ours, real in ranks), key=abs)
    print(
        f"| {workload} | {layout} | {predicted.step_seconds:.3f} | {measured.step_seconds:.3f} "
        f"| {time_error:+.1%} | {megabytes(predicted)} | {megabytes(measured)} "
        f"| {memory_error:+.1%} |",
        flush=True,
    )
    return bool(abs(time_error) <= TIME_TARGET and abs(memory_error) <= MEMORY_TARGET)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["small", "base"])
    parser.add_argument(
        "--layouts", "--schedules", nargs="+", choices=list(LAYOUTS), default=list(LAYOUTS)
    )
    parser.add_argument("--steps", type=int, help="of each run; the first is not counted")
    parser.add_argument("--repeats", type=int, default=1, help="a row has the fastest")
    options = parser.parse_args()
    if options.repeats < 1 or (options.steps is not None and options.steps < 2):
        parser.error("--repeats must be at least 1, and --steps at least 2")

    print(
        "| Workload | Layout | Predicted step, s | Measured | Error "
        "| Predicted peak by rank, MB | Measured | Worst error |\n" + "|---" * 8 + "|"
    )
    met = [
        compare(workload, layout, options.steps, options.repeats)
        for workload in options.workloads
        for layout in options.layouts
    ]
    print(
        f"\n{sum(met)} of {len(met)} rows are within {TIME_TARGET:.0%} in time "
        f"and {MEMORY_TARGET:.0%} in memory."
    )
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
