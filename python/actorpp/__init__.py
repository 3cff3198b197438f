"""Trains models that are too big for one device. docs/python.md is the manual."""

from pathlib import Path

from actorpp import _load  # noqa: F401
from actorpp._core import use_pooled_allocator, versions
from actorpp.commands import (
    check,
    checkpoint_step,
    export_weights,
    init,
    is_finished,
    plan,
    show_data,
    simulate,
    write_report,
)
from actorpp.data import Data, DataSource
from actorpp.errors import InputError, RunError
from actorpp.events import (
    CheckpointEvent,
    EndEvent,
    EvalEvent,
    Event,
    ExpertLoad,
    Generation,
    HeldBytes,
    LayerSeconds,
    Metric,
    OperatorSeconds,
    Prediction,
    RebalanceEvent,
    ResumeEvent,
    StartEvent,
    StepEvent,
    Versions,
    WorkerProfile,
)
from actorpp.model import Layer, Model
from actorpp.objective import Completions, Mean, Objective, Sums
from actorpp.optimizers import Optimizer, ParameterUpdate
from actorpp.runtime import Runtime, Sampling
from actorpp.schedules import (
    Action,
    ActionKind,
    PieceCost,
    Schedule,
    ScheduleRequest,
    Span,
    Timing,
    add_schedule,
    equal_piece_costs,
    make_schedule,
    schedule_names,
    verify,
)

__version__: str = versions().actorpp
#: In a wheel: the prefix that has the C++ headers, the library and its package files.
cmake_prefix_path = str(Path(__file__).parent)

__all__ = [
    "Action",
    "ActionKind",
    "CheckpointEvent",
    "Completions",
    "Data",
    "DataSource",
    "EndEvent",
    "EvalEvent",
    "Event",
    "ExpertLoad",
    "Generation",
    "HeldBytes",
    "InputError",
    "Layer",
    "LayerSeconds",
    "Mean",
    "Metric",
    "Model",
    "Objective",
    "OperatorSeconds",
    "Optimizer",
    "ParameterUpdate",
    "PieceCost",
    "Prediction",
    "RebalanceEvent",
    "ResumeEvent",
    "RunError",
    "Runtime",
    "Sampling",
    "Schedule",
    "ScheduleRequest",
    "Span",
    "StartEvent",
    "StepEvent",
    "Sums",
    "Timing",
    "Versions",
    "WorkerProfile",
    "add_schedule",
    "check",
    "checkpoint_step",
    "cmake_prefix_path",
    "equal_piece_costs",
    "export_weights",
    "init",
    "is_finished",
    "make_schedule",
    "plan",
    "schedule_names",
    "show_data",
    "simulate",
    "use_pooled_allocator",
    "verify",
    "versions",
    "write_report",
]
