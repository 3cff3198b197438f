"""What running without a barrier gains, what snapshots cost, and how long a restart takes."""

import argparse
import os
import signal
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from runner import ACTORPP, MPIRUN, Run, read_events, run_actorpp, topology

# Before these, snapshots still fault in their pages.
STEPS_BEFORE_STEADY_SNAPSHOTS = 6
KILLS = 10


def barrier(args: argparse.Namespace) -> None:
    settings = {"pipeline.schedule": args.schedule, "train.steps": args.steps + 2}
    seconds: dict[bool, list[float]] = {True: [], False: []}
    for _ in range(args.turns):
        for waits, turns in seconds.items():
            run = run_actorpp(args.workload, settings | {"pipeline.barrier": waits})
            # Without a barrier the last step also drains the pipeline.
            turns.append(statistics.median(step["seconds"] for step in run.of("step")[1:-1]))
            print(f"  barrier = {str(waits).lower()}: {turns[-1]:.3f} s a step", flush=True)
    gain = statistics.median(seconds[True]) / statistics.median(seconds[False])
    print(f"  {gain:.3f}x the tokens/s without it")


def snapshots(args: argparse.Namespace) -> None:
    """Every second step bears a snapshot, so that a change in the machine's speed cancels."""
    steps = STEPS_BEFORE_STEADY_SNAPSHOTS + 2 * args.steps + 1
    run = run_actorpp(args.workload, {"checkpoint.snapshot_every": 2, "train.steps": steps})
    seconds = [step["seconds"] for step in run.of("step")]
    print("  seconds a step:", *(f"{each:.2f}" for each in seconds))
    bearing = range(STEPS_BEFORE_STEADY_SNAPSHOTS, steps - 1, 2)
    costs = [2 * seconds[at] / (seconds[at - 1] + seconds[at + 1]) - 1 for at in bearing]
    print(
        f"  a snapshot adds {statistics.median(costs):.1%} to a step "
        f"({min(costs):.1%} to {max(costs):.1%})"
    )


def restart(_: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        command = [str(ACTORPP), "launch", "-n", "2", str(topology("small"))]
        command += ["--max-restarts", str(KILLS), "--set", f"output.dir={folder}/run"]
        for setting in ("checkpoint.snapshot_every=1", "checkpoint.every=1000", "train.steps=1000"):
            command += ["--set", setting]
        path = {"PATH": f"{Path(MPIRUN).parent}:{os.environ['PATH']}"}
        quiet = subprocess.DEVNULL
        with subprocess.Popen(command, env=os.environ | path, stdout=quiet, stderr=quiet) as job:

            def await_steps(start: int, steps: int) -> Run:
                """The events of that start, once it has taken so many steps."""
                while job.poll() is None:
                    events = read_events(Path(folder, "run/metrics.jsonl"))
                    starts = [at for at, event in enumerate(events) if event["event"] == "start"]
                    run = Run(events[starts[start] :] if len(starts) > start else [], 0)
                    if len(run.of("step")) >= steps:
                        return run
                    time.sleep(0.01)
                raise SystemExit(f"launch ended with status {job.returncode}")

            seconds, steps = [], []
            try:
                for start in range(KILLS):
                    run = await_steps(start, 5)
                    steps.append(run.of("step")[-1]["seconds"])
                    time.sleep(steps[-1] * start / KILLS)
                    os.kill(run.of("start")[0]["pids"][start % 2], signal.SIGKILL)
                    killed_at = time.monotonic()
                    await_steps(start + 1, 1)
                    seconds.append(time.monotonic() - killed_at)
            finally:
                job.terminate()
    print(
        f"  from a kill to the next finished step: {statistics.median(seconds):.2f} s "
        f"({min(seconds):.2f} to {max(seconds):.2f}); a step takes {statistics.median(steps):.2f} s"
    )


def main() -> None:
    cases: dict[str, Callable[[argparse.Namespace], None]] = {
        "barrier": barrier,
        "snapshots": snapshots,
        "restart": restart,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--cases", nargs="+", choices=cases, default=list(cases))
    add("--workload", choices=["small", "base"], default="base", help="restart runs small")
    add("--schedule", default="zb-h2", help="for barrier")
    add("--steps", type=int, default=4, help="timed steps a run")
    add("--turns", type=int, default=2, help="for barrier")
    args = parser.parse_args()
    for case in args.cases:
        print(case, flush=True)
        cases[case](args)


if __name__ == "__main__":
    main()
