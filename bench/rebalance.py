"""How near live rebalancing comes to the best fixed split, and how long a checkpoint stalls.

uneven: starts at layers = [7, 1]. slowed: in mid-run, a busy process takes half of rank 1's core.
Both time the steps that follow the first --settle steps after the change.
"""

import argparse
import contextlib
import os
import subprocess
import sys
from collections.abc import Mapping

from runner import Run, run_actorpp

BLOCKS = 8  # in tiny and in small
STEPS_BEFORE_SLOWING = 4


def run_pinned(workload: str, settings: Mapping[str, object], slow_after: int | None) -> Run:
    cores = sorted(os.sched_getaffinity(0))[:2]
    if len(cores) < 2:
        sys.exit("this benchmark needs two cores")
    with contextlib.ExitStack() as cleanup:

        def take_half_a_core() -> None:
            busy = cleanup.enter_context(subprocess.Popen([sys.executable, "-c", "while 1: pass"]))
            cleanup.callback(busy.kill)
            os.sched_setaffinity(busy.pid, {cores[1]})

        after_step = (slow_after, take_half_a_core) if slow_after else None
        return run_actorpp(workload, settings, cores=cores, after_step=after_step)


def best_fixed_seconds(args: argparse.Namespace, first_blocks: list[int], slowed: bool) -> float:
    seconds = []
    for first in first_blocks:
        layers = [first, BLOCKS - first]
        settings = {"pipeline.layers": layers, "train.steps": 1 + args.steps}
        seconds.append(run_pinned(args.workload, settings, 1 if slowed else None).step_seconds())
        print(f"  fixed at {layers}: {seconds[-1]:.3f} s a step", flush=True)
    return min(seconds)


def rebalance(args: argparse.Namespace, slowed: bool) -> None:
    best = best_fixed_seconds(args, [6, 7] if slowed else [4, 5], slowed)
    changed_after = STEPS_BEFORE_SLOWING if slowed else 0
    settings = {
        "pipeline.layers": [5, 3] if slowed else [7, 1],
        "supervisor.rebalance": True,
        "train.steps": changed_after + args.settle + args.steps,
    }
    run = run_pinned(args.workload, settings, changed_after or None)
    print("  seconds a step:", *(f"{event['seconds']:.2f}" for event in run.of("step")))
    for move in run.of("rebalance"):
        print("  step {step}: {from} to {to} in {seconds:.3f} s".format_map(move))
    settled = run.step_seconds(changed_after + args.settle)
    print(f"  settled at {settled:.3f} s: {settled / best - 1:+.1%} against the best fixed split")


def checkpoint_stall(workload: str) -> None:
    # Step 2 is the one that runs with no checkpoint being written.
    run = run_actorpp(workload, {"train.steps": 4, "checkpoint.every": 2})
    step_seconds = run.of("step")[1]["seconds"]
    print("  seconds a step:", *(f"{event['seconds']:.2f}" for event in run.of("step")))
    for event in run.of("checkpoint"):
        stall = event["seconds"]
        print(
            f"  step {event['step']}: stalled {stall:.3f} s, {stall / step_seconds:.1%} of a step"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    cases = ["uneven", "slowed", "checkpoint"]
    add("--cases", nargs="+", choices=cases, default=cases)
    add("--workload", choices=["tiny", "small"], default="small", help="for uneven and slowed")
    add("--checkpoint-workload", choices=["tiny", "small", "base"], default="base")
    add("--settle", type=int, default=10, help="steps that rebalancing may take")
    add("--steps", type=int, default=5, help="timed steps a run")
    args = parser.parse_args()
    for case in args.cases:
        print(case, flush=True)
        if case == "checkpoint":
            checkpoint_stall(args.checkpoint_workload)
        else:
            rebalance(args, slowed=case == "slowed")


if __name__ == "__main__":
    main()
