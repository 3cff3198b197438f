"""What each axis saves in memory, beside the theory, and what ZeRO costs in time."""

import argparse
import statistics
from collections.abc import Mapping

from runner import Run, run_actorpp

Settings = Mapping[str, object]

KINDS = ["parameters", "gradients", "optimizer"]
# The stage of ZeRO from which each kind is sharded.
SHARDED_FROM = {"parameters": 3, "gradients": 2, "optimizer": 1}
ONE_STAGE = {"pipeline.stages": 1, "parallel.replicas": 1, "pipeline.chunks": 1}
# So few tokens that the state is nearly all of the memory.
STATE_ONLY = ONE_STAGE | {"data.seq_len": 16, "train.batch_size": 4, "train.steps": 2}
MEGABYTE = 1e6


def parallel(axes: Settings) -> dict[str, object]:
    return {f"parallel.{key}": value for key, value in axes.items()}


def name_of(axes: Settings) -> str:
    return ", ".join(f"{key} = {value}" for key, value in axes.items()) or "one worker"


def run_on_workers(workload: str, settings: Settings, axes: Settings) -> Run:
    """With a rank for each worker, so that a rank's peak is a worker's."""
    ranks = 1
    for axis in ("replicas", "tensor", "sequence"):
        ranks *= int(str(axes.get(axis, 1)))
    return run_actorpp(workload, {**settings, **parallel(axes)}, ranks=ranks)


def held(run: Run, kind: str) -> int:
    return int(max(worker[kind] for worker in run.of("end")[0]["held_bytes"]))


def resident(run: Run) -> int:
    return int(max(run.of("end")[0]["peak_memory_bytes"]))


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def heading(*cells: str) -> None:
    print()
    row(*cells)
    print("|---" * len(cells) + "|")


def show_state(workload: str) -> None:
    heading("Layout", *(kind.capitalize() for kind in KINDS), "Peak resident")
    whole = run_on_workers(workload, STATE_ONLY, {})
    layouts: list[dict[str, int]] = [{}, {"tensor": 2}, {"tensor": 3}, {"tensor": 4}]
    layouts += [{"replicas": replicas, "zero": zero} for replicas in (2, 4) for zero in (1, 2, 3)]
    layouts += [{"replicas": 2, "tensor": 2, "zero": 3}]
    for axes in layouts:
        run = run_on_workers(workload, STATE_ONLY, axes) if axes else whole
        cells = []
        for kind in KINDS:
            shards = axes.get("replicas", 1) if axes.get("zero", 0) >= SHARDED_FROM[kind] else 1
            share = held(whole, kind) / shards / axes.get("tensor", 1)
            cells.append(
                f"{held(run, kind) / MEGABYTE:.0f} MB ({held(run, kind) / share - 1:+.0%})"
            )
        row(name_of(axes), *cells, f"{resident(run) / MEGABYTE:.0f} MB")


def show_activations(workload: str, tokens: int) -> None:
    def activations(axes: Settings) -> int:
        one_sample = STATE_ONLY | {"train.batch_size": 1}
        short = run_on_workers(workload, one_sample, axes)
        long = run_on_workers(workload, one_sample | {"data.seq_len": tokens}, axes)
        return resident(long) - resident(short)

    heading("Layout", f"Activations at {tokens} tokens", "Of one worker's")
    whole = activations({})
    layouts: list[Settings] = [{}, {"tensor": 2}]
    layouts += [{"tensor": 2, "sequence_mode": mode} for mode in ("split_gather", "ring")]
    layouts += [{"sequence": 2, "sequence_mode": mode} for mode in ("all_to_all", "ring_attn")]
    for axes in layouts:
        size = activations(axes) if axes else whole
        row(name_of(axes), f"{size / MEGABYTE:.0f} MB", f"{size / whole:.2f}")


def show_time(workload: str, stages: list[int], repeats: int) -> None:
    settings = ONE_STAGE | {"pipeline.chunks": 2, "train.steps": 3}
    seconds: dict[int, list[float]] = {zero: [] for zero in stages}
    for _ in range(repeats):
        for zero, times in seconds.items():
            run = run_on_workers(workload, settings, {"replicas": 2, "zero": zero})
            times += [step["seconds"] for step in run.of("step")[1:]]
    heading("2 replicas", "Step", "Against zero = 0")
    for zero, times in seconds.items():
        median = statistics.median(times)
        row(
            f"zero = {zero}",
            f"{median:.2f} s",
            f"{median / statistics.median(seconds[0]) - 1:+.1%}",
        )


def main() -> None:
    tables = ["state", "activations", "time"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", default="base")
    parser.add_argument("--tables", nargs="+", choices=tables, default=tables)
    parser.add_argument("--tokens", type=int, default=1024, help="in the activations' one sample")
    parser.add_argument("--repeats", type=int, default=2, help="of the timed runs, taken in turn")
    parser.add_argument("--zero", type=int, nargs="+", default=[1, 2, 3], help="stages to time")
    args = parser.parse_args()
    if "state" in args.tables:
        show_state(args.workload)
    if "activations" in args.tables:
        show_activations(args.workload, args.tokens)
    if "time" in args.tables:
        show_time(args.workload, [0, *args.zero], args.repeats)


if __name__ == "__main__":
    main()
