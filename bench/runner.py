"""Runs actorpp on a workload, and reads the figures that the benchmarks share."""

import json
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

BENCH = Path(__file__).resolve().parent
ACTORPP = BENCH.parent / "build/actorpp"
MPIRUN = shutil.which("mpirun", path=BENCH.parent / ".venv/bin") or "mpirun"
POLL_SECONDS = 0.02
# What a workload says of its layout.
LAYOUT_LINE = re.compile(r"^(stages|chunks|threads) = .*\n", re.MULTILINE)

Event = dict[str, Any]
Record = Callable[..., None]  # takes one measurement's figures, by name


@dataclass
class Effort:
    quick: bool
    repeats: int
    steps: int | None
    compile: bool


@dataclass
class Run:
    events: list[Event]
    first_step_seconds: float  # from the launch
    resolved: dict[str, Any] = field(default_factory=dict)  # resolved.toml
    operators: list[dict[str, Any]] = field(default_factory=list)  # with output.profile

    def of(self, kind: str) -> list[Event]:
        return [event for event in self.events if event["event"] == kind]

    def step_seconds(self, after_step: int = 1) -> float:
        """The median of the steps that follow `after_step`."""
        return float(statistics.median(e["seconds"] for e in self.of("step")[after_step:]))

    def step_flops(self) -> float:
        """Of the model's own arithmetic, forward and backward."""
        (end,) = self.of("end")
        return float(
            end["tflops"] * 1e12 / end["tokens_per_second"] * self.of("step")[-1]["tokens"]
        )

    def memory_mib(self) -> float:
        """The ranks' peaks, summed."""
        return float(sum(self.of("end")[0]["peak_memory_bytes"]) / 2**20)

    def layout(self) -> str:
        """As in "2 replicas, ZeRO 1, 4 chunks"."""
        pipeline, parallel = self.resolved["pipeline"], self.resolved["parallel"]
        parts = {
            f"{pipeline['stages']} stages, {pipeline['schedule']}": pipeline["stages"] > 1,
            f"{parallel['replicas']} replicas": parallel["replicas"] > 1,
            f"{parallel['tensor']} tensor": parallel["tensor"] > 1,
            f"{self.resolved['train']['threads']} threads": self.resolved["train"]["threads"] > 1,
            f"ZeRO {parallel['zero']}": parallel["zero"] > 0,
            f"{pipeline['chunks']} chunk{'s' if pipeline['chunks'] > 1 else ''}": True,
        }
        return ", ".join(text for text, applies in parts.items() if applies)


def topology(workload: str | Path) -> Path:
    return workload if isinstance(workload, Path) else BENCH / "workloads" / f"{workload}.toml"


def read_topology(workload: str) -> dict[str, Any]:
    return tomllib.loads(topology(workload).read_text())


def write_without_layout(workload: str | Path, folder: str) -> Path:
    path = Path(folder, topology(workload).name)
    text = LAYOUT_LINE.sub("", topology(workload).read_text())
    path.write_text(text.replace('"../', f'"{BENCH}/'))
    return path


def read_events(metrics: Path) -> list[Event]:
    """Without a last line that is still being written."""
    lines = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
    return [json.loads(line) for line in lines]


def mpirun(program: list[str], ranks: int, cores: Sequence[int]) -> list[str]:
    if not cores:
        return [MPIRUN, "-n", str(ranks), *program]
    groups = [["-n", "1", "taskset", "-c", str(core), *program, ":"] for core in cores[:ranks]]
    return [MPIRUN, *(word for group in groups for word in group)][:-1]


def run_actorpp(
    workload: str | Path,
    settings: Mapping[str, object],
    *,
    ranks: int = 2,
    stated_layout: bool = True,
    cores: Sequence[int] = (),
    after_step: tuple[int, Callable[[], None]] | None = None,
) -> Run:
    """Pins rank r to cores[r], if given. `after_step` is a step, and what to do when it ends.

    Without `stated_layout`, the workload's stages, chunks and threads are left out.
    """
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        metrics = Path(folder, "run/metrics.jsonl")
        file = topology(workload) if stated_layout else write_without_layout(workload, folder)
        program = [str(ACTORPP), "run", str(file)]
        for key, value in {**settings, "output.dir": str(metrics.parent)}.items():
            program += ["--set", f"{key}={json.dumps(value)}"]

        launched = time.monotonic()
        with subprocess.Popen(mpirun(program, ranks, cores), stdout=log, stderr=log) as job:

            def wait_for(step: int) -> None:
                while job.poll() is None and len(Run(read_events(metrics), 0).of("step")) < step:
                    time.sleep(POLL_SECONDS)

            wait_for(1)
            first_step_seconds = time.monotonic() - launched
            if after_step:
                wait_for(after_step[0])
                after_step[1]()
        if job.returncode != 0:
            log.seek(0)
            sys.exit(f"{' '.join(program)} ended with status {job.returncode}:\n{log.read()}")
        resolved = tomllib.loads(metrics.with_name("resolved.toml").read_text())
        profile = metrics.with_name("operators.json")
        operators = json.loads(profile.read_text())["operators"] if profile.exists() else []
        return Run(read_events(metrics), first_step_seconds, resolved, operators)
