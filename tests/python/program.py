"""Runs the real program as a user does: a topology file, a command line, a run's folder."""

import contextlib
import importlib.util
import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).resolve().parents[2]
ACTORPP = Path(os.environ.get("ACTORPP", ROOT / "build/actorpp")).resolve()
MPIRUN = shutil.which("mpirun", path=ROOT / ".venv/bin") or "mpirun"
# scripts/test-gpu sets it to "cuda". Otherwise GPUs are hidden, so that "auto" is the CPU.
DEVICE = os.environ.get("TEST_DEVICE", "cpu")
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
EMULATE_GPU = ROOT / "scripts/emulate-gpu"
# A bundle has no emulator, and neither has a build with a CPU-only LibTorch.
CAN_EMULATE = EMULATE_GPU.exists() and (ROOT / "build/libactorpp-cuda.so").exists()
needs_emulator = pytest.mark.skipif(not CAN_EMULATE, reason="this build has no emulated GPU")
HAS_BINDING = importlib.util.find_spec("actorpp") is not None
# Only there to turn a hang into a failure.
TIME_LIMIT_SECONDS = 360 if "EMULATED_GPUS" in os.environ else 120

# A new model that needs no folder, on tokens that need no file.
TINY = {
    "model.config.model_type": "llama",
    "model.config.vocab_size": 256,
    "model.config.hidden_size": 32,
    "model.config.intermediate_size": 48,
    "model.config.num_hidden_layers": 4,
    "model.config.num_attention_heads": 4,
    "model.config.num_key_value_heads": 2,
    "data.train": "random",
    "data.seq_len": 16,
    "train.steps": 3,
    "train.batch_size": 8,
}


def toml_value(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {toml_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(toml_value, value)) + "]"
    return json.dumps(value, default=str, ensure_ascii=False)


def to_toml(settings):
    """{"table.key": value} as TOML, one key a line. A value of None leaves its key out."""
    tables = {}
    for name, value in settings.items():
        if value is not None:
            table, _, key = name.rpartition(".")
            tables.setdefault(table, []).append(f"{key} = {toml_value(value)}\n")
    return "\n".join(f"[{table}]\n{''.join(lines)}" for table, lines in tables.items())


def kill_tree(process):
    """mpirun puts its ranks in sessions of their own, out of reach of a signal to its group."""
    if process.poll() is None:
        parent = psutil.Process(process.pid)
        for member in [*parent.children(recursive=True), parent]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()


@dataclass
class Outcome:
    status: int
    stdout: str
    stderr: str

    @property
    def output(self):
        return self.stdout + self.stderr

    def json(self):
        return json.loads(self.stdout)


@dataclass
class Run:
    """An output folder, with the topology that writes it."""

    topology: Path
    dir: Path
    outcome: Outcome | None = None

    @property
    def model(self):
        return self.dir / "model"

    def events(self, kind=None):
        """The whole lines of metrics.jsonl so far, so a live run can be watched."""
        path = self.dir / "metrics.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [event for event in map(json.loads, lines) if kind in (None, event["event"])]

    @property
    def steps(self):
        """Step events in order. After a resume, the last event for a step counts."""
        latest = {event["step"]: event for event in self.events("step")}
        return [latest[step] for step in sorted(latest)]

    @property
    def losses(self):
        return [event["loss"] for event in self.steps]


class Workspace:
    """A working directory. `ranks=None` runs the program without mpirun."""

    def __init__(self, folder):
        self.folder = folder
        self.device = DEVICE
        self.program = [ACTORPP]
        self._wrapper = []
        self._processes = []

    def emulate(self, gpus, *options):
        """From now on, commands run on that many emulated GPUs."""
        if not CAN_EMULATE:
            pytest.skip("this build has no emulated GPU")
        self.device = "cuda"
        counts = ["--counts", self.folder / "counts.jsonl"]
        self._wrapper = [EMULATE_GPU, "--gpus", str(gpus), *counts, *map(str, options)]

    def use_gpus(self, gpus, *options):
        """Those that scripts/test-gpu has, or else that many emulated ones."""
        if DEVICE == "cpu":
            self.emulate(gpus, *options)

    def use_python(self, *arguments):
        """From now on commands go to `python -m actorpp`, or to Python with these arguments."""
        if not HAS_BINDING:
            pytest.skip("this build has no Python binding")
        self.program = [sys.executable, *(arguments or ["-m", "actorpp"])]

    def take_counts(self):
        """The emulator's figures for each process since the last call."""
        path = self.folder / "counts.jsonl"
        counts = [json.loads(line) for line in path.read_text().splitlines()]
        path.unlink()
        return counts

    def write_jsonl(self, name, records):
        path = self.folder / name
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
        return path

    def prepare(self, settings, name="run"):
        """Writes NAME.toml, whose output goes to runs/NAME."""
        topology = self.folder / f"{name}.toml"
        where = {} if self.device == "cpu" else {"pipeline.device": self.device}
        topology.write_text(to_toml(where | settings))
        return Run(topology, self.folder / (settings.get("output.dir") or f"runs/{name}"))

    def start(self, *arguments, ranks=None, env=None):
        """Starts `actorpp ARGUMENTS`, for `finish`. The test's end kills what is left of it."""
        launcher = [] if ranks is None else [MPIRUN, "-n", str(ranks)]
        log = self.folder / f"process-{len(self._processes)}"
        # Files, since a pipe that nobody reads would stall a long run.
        with open(f"{log}.out", "w") as stdout, open(f"{log}.err", "w") as stderr:
            process = subprocess.Popen(
                [*self._wrapper, *launcher, *self.program, *map(str, arguments)],
                cwd=self.folder,
                env=os.environ | (NO_GPU if self.device == "cpu" else {}) | (env or {}),
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
            )
        self._processes.append(process)
        return process

    def finish(self, process, status=0, time_limit_seconds=TIME_LIMIT_SECONDS):
        """Waits for the process, and checks its exit status unless `status` is None."""
        hung = False
        try:
            process.wait(time_limit_seconds)
        except subprocess.TimeoutExpired:
            hung = True
            kill_tree(process)
        log = self.folder / f"process-{self._processes.index(process)}"
        streams = [log.with_suffix(end).read_text(errors="replace") for end in (".out", ".err")]
        outcome = Outcome(process.wait(), *streams)
        context = f"{' '.join(map(str, process.args))}\n{outcome.output}"
        assert not hung, f"still running after {time_limit_seconds} s: {context}"
        assert status in (None, outcome.status), f"exit {outcome.status}, not {status}: {context}"
        return outcome

    def actorpp(self, *arguments, ranks=None, env=None, status=0):
        return self.finish(self.start(*arguments, ranks=ranks, env=env), status)

    def train(self, settings, *arguments, name="run", ranks=None, env=None, status=0):
        run = self.prepare(settings, name)
        command = ["run", run.topology.name, *arguments]
        run.outcome = self.actorpp(*command, ranks=ranks, env=env, status=status)
        return run

    def close(self):
        for process in self._processes:
            kill_tree(process)
            process.wait()
