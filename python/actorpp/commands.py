"""The program's commands that need no ranks. An argument means what the flag of its name does."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace as Options
from typing import Any, overload

from actorpp import _core
from actorpp._topology import Topology, as_list, file_and_text
from actorpp.errors import InputError, print_warning
from actorpp.schedules import PieceCost, Schedule, Timing, equal_piece_costs

MAX_RANKS = 1 << 20

Json = dict[str, Any]
File = str | os.PathLike[str]


def _cluster(
    topology: Topology,
    overrides: Sequence[str],
    ranks: int = 1,
    hardware: File | None = None,
    memory: str | None = None,
) -> Options:
    if not 1 <= ranks <= MAX_RANKS:
        raise InputError(f"ranks: is {ranks}; give 1 to {MAX_RANKS}")
    file, text = file_and_text(topology)
    return Options(
        file=file if topology != "" else "",
        text=text,
        overrides=as_list(overrides),
        ranks=ranks,
        hardware=hardware and os.fspath(hardware),
        memory=memory,
    )


def check(
    topology: Topology,
    *,
    ranks: int = 1,
    hardware: File | None = None,
    memory: str | None = None,
    overrides: Sequence[str] = (),
    config_only: bool = False,
) -> Json:
    """Refuses what a run would refuse, and returns what `actorpp check --json` prints."""
    cluster = _cluster(topology, overrides, ranks, hardware, memory)
    options = Options(topology=cluster, config_only=config_only)
    return dict(json.loads(_core.check(options, print_warning)))


def plan(
    topology: Topology,
    *,
    ranks: int = 1,
    hardware: File | None = None,
    memory: str | None = None,
    overrides: Sequence[str] = (),
    output: File | None = None,
) -> Json:
    """The fastest layouts that fit, as `actorpp plan --json` prints them."""
    options = Options(
        topology=_cluster(topology, overrides, ranks, hardware, memory), output=output
    )
    return dict(json.loads(_core.plan(options, print_warning)))


@overload
def simulate(
    topology: Schedule, costs: Sequence[PieceCost] | None = None, *, barrier: bool = True
) -> Timing: ...


@overload
def simulate(
    topology: Topology = "",
    costs: Sequence[float] | None = None,
    *,
    barrier: bool = True,
    ranks: int = 1,
    hardware: File | None = None,
    memory: str | None = None,
    overrides: Sequence[str] = (),
    schedule: str | None = None,
    stages: int | None = None,
    chunks: int | None = None,
    virtual_stages: int | None = None,
    max_in_flight: float | None = None,
    trace: File | None = None,
) -> Json: ...


def simulate(
    topology: Topology | Schedule = "",
    costs: Sequence[Any] | None = None,
    *,
    barrier: bool = True,
    ranks: int = 1,
    hardware: File | None = None,
    memory: str | None = None,
    overrides: Sequence[str] = (),
    schedule: str | None = None,
    stages: int | None = None,
    chunks: int | None = None,
    virtual_stages: int | None = None,
    max_in_flight: float | None = None,
    trace: File | None = None,
) -> Json | Timing:
    """Predicts a step.

    For a Schedule and its pieces' costs, it returns a Timing. For a topology, or for a named
    `schedule` with `costs` of (F, B, W, C), it returns what `actorpp simulate --json` prints.
    """
    if isinstance(topology, Schedule):
        pieces = costs or equal_piece_costs(topology.stage_of_piece)
        return _core.simulate_schedule(topology, pieces, barrier)
    options = Options(
        topology=_cluster(topology, overrides, ranks, hardware, memory),
        schedule=schedule,
        stages=stages,
        chunks=chunks,
        virtual_stages=virtual_stages,
        costs=costs if costs is None or isinstance(costs, str) else ",".join(map(str, costs)),
        max_in_flight=max_in_flight,
        trace=trace,
        no_barrier=not barrier,
    )
    return dict(json.loads(_core.simulate(options, print_warning)))


def show_data(
    topology: Topology, *, samples: int = 3, eval: bool = False, overrides: Sequence[str] = ()
) -> Json:
    """Samples with their scored tokens, and the records' lengths, as `actorpp data --json`."""
    options = Options(topology=_cluster(topology, overrides), samples=samples, eval=eval)
    return dict(json.loads(_core.show_data(options, print_warning)))


def init(
    model: File,
    output: File = "train.toml",
    *,
    data: File | None = None,
    ranks: int = 1,
    hardware: File | None = None,
    memory: str | None = None,
    overrides: Sequence[str] = (),
    config_only: bool = False,
    force: bool = False,
) -> Path:
    """Writes a commented topology with a planned layout, and returns its path."""
    options = Options(
        topology=_cluster(output, overrides, ranks, hardware, memory),
        model=os.fspath(model),
        data=data and os.fspath(data),
        config_only=config_only,
        force=force,
    )
    _core.init(options, print_warning)
    return Path(output)


def export_weights(
    checkpoint: File,
    out: File,
    *,
    merge_lora: bool = False,
    dtype: str | None = None,
    base: File = "",
) -> None:
    """Writes a checkpoint or a run as a Hugging Face model or a PEFT adapter."""
    options = Options(checkpoint=checkpoint, out=out, merge_lora=merge_lora, dtype=dtype, base=base)
    _core.export_weights(options, print_warning)


def write_report(run_dir: File) -> Path:
    """Writes a run's report.html again, and returns its path."""
    return _core.write_report(run_dir)


def checkpoint_step(run_dir: File) -> int:
    """The step of a run's newest checkpoint, or 0."""
    return _core.checkpoint_step(run_dir)


def is_finished(run_dir: File) -> bool:
    """Whether a run has taken its last step and written its export."""
    return _core.is_finished(run_dir)
