"""What needs no peer: the machine's ceiling, the runtime's own cost, and growth."""

import importlib.metadata
import json
import os
import platform
import random
import re
import subprocess
import tempfile
from pathlib import Path
from unittest.mock import patch

import torch

from runner import ACTORPP, Effort, Record, mpirun, read_topology, run_actorpp

BUILD = ACTORPP.parent
KERNEL_BENCH = "bench/kernel-bench"
OVERHEAD_BENCH = "bench/overhead-bench"
CORES = 2
GROWTH = 10
RECORDS = 10_000
# Sequences with their windows. The others are compared with the first.
WINDOWS = [(4096, 256), (16384, 256), (16384, 1024)]


def build_programs() -> None:
    targets = [ACTORPP.name, KERNEL_BENCH, OVERHEAD_BENCH]
    subprocess.run(["ninja", "--quiet", "-C", BUILD, *targets], stdout=2, check=True)


def machine(record: Record) -> None:
    names = re.findall(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    record(
        cpu=names[0] if names else platform.machine(),
        vectors=torch.backends.cpu.get_cpu_capability(),
        torch=torch.__version__.partition("+")[0],
        transformers=importlib.metadata.version("transformers"),
    )


def ceiling(record: Record) -> None:
    """GFLOP/s a core, while both cores work as they do in a step."""
    command = [str(BUILD / KERNEL_BENCH), "--ceiling"]
    programs = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(CORES)]
    cores = [json.loads(program.communicate()[0]) for program in programs]
    record(**{name: sum(core[name] for core in cores) / CORES for name in cores[0]})


def overhead(effort: Effort, record: Record) -> None:
    program = [str(BUILD / OVERHEAD_BENCH), "4" if effort.quick else "32"]
    for _ in range(effort.repeats):
        for ranks, command in (1, program), (2, mpirun(program, 2, ())):
            output = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
            record(ranks=ranks, **json.loads(output))


def write_records(path: Path, count: int) -> None:
    draw = random.Random(0)
    with path.open("w") as file:
        for _ in range(count):
            print(json.dumps({"input_ids": list(draw.randbytes(32))}), file=file)


def growth(effort: Effort, record: Record) -> None:
    """On tiny, where the runtime's own share is largest, under 1F1B."""
    chunks = read_topology("tiny")["pipeline"]["chunks"]
    config = json.loads((Path(__file__).parent / "models/tiny/config.json").read_text())
    steps = {"train.steps": 2 if effort.quick else 8}
    for factor in [1, GROWTH] * effort.repeats:
        grown = {
            "chunks": {"pipeline.chunks": factor * chunks, "train.batch_size": factor * chunks},
            "layers": {"model.config.num_hidden_layers": factor * config["num_hidden_layers"]},
        }
        for what, settings in grown.items():
            run = run_actorpp("tiny", steps | settings)
            record(of=what, factor=factor, seconds=run.step_seconds(), memory_mib=run.memory_mib())

        # An empty cache would also time the matrix products, which does not grow with the data.
        with (
            tempfile.TemporaryDirectory() as folder,
            patch.dict(os.environ, ACTORPP_CACHE=folder, ACTORPP_CPU_GEMM="own"),
        ):
            data = Path(folder, "train.jsonl")
            write_records(data, factor * RECORDS)
            run = run_actorpp("tiny", steps | {"data.train": str(data)})
            record(of="data", factor=factor, seconds=run.first_step_seconds)


def windows(effort: Effort, record: Record) -> None:
    """Attention's own time in two blocks of small, for the same tokens in a step."""
    model = {"model_type": "mistral", "num_hidden_layers": 2}
    for length, window in WINDOWS * effort.repeats:
        settings: dict[str, object] = {f"model.config.{key}": value for key, value in model.items()}
        settings |= {"model.config.sliding_window": window, "data.seq_len": length}
        settings |= {"train.batch_size": 16384 // length, "pipeline.chunks": 1}
        run = run_actorpp("small", settings | {"train.steps": 3, "output.profile": True})
        seconds = sum(each["seconds"] for each in run.operators if "attention" in each["name"])
        record(length=length, window=window, seconds=seconds)


def crowding(effort: Effort, record: Record) -> None:
    """More ranks than cores, on small."""
    chunks = read_topology("small")["pipeline"]["chunks"]
    for stages, replicas in [(2, 1), (4, 2), (8, 1)] * effort.repeats:
        settings = {"pipeline.stages": stages, "pipeline.chunks": chunks // replicas}
        settings["train.steps"] = 2 if effort.quick else 4
        run = run_actorpp("small", settings, ranks=stages * replicas)
        record(stages=stages, replicas=replicas, step_seconds=run.step_seconds())
