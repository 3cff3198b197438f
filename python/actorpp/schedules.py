"""Schedules as data. docs/schedules.md describes them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum

from actorpp import _core


class ActionKind(IntEnum):
    """F, B, W, or both halves of a backward at once."""

    Forward = 0
    BackwardInput = 1
    BackwardWeight = 2
    Backward = 3


@dataclass(frozen=True)
class Action:
    """One microbatch through one piece, a consecutive run of the model's layers."""

    kind: ActionKind
    piece: int
    microbatch: int


@dataclass(frozen=True)
class Span:
    """An action as it ran or was simulated."""

    action: Action
    begin: float
    end: float


@dataclass
class Schedule:
    """What every stage does in one step, in order."""

    name: str
    chunks: int
    stage_of_piece: list[int]
    actions: list[list[Action]]
    #: By stage, or empty: the indices of the forwards that overlap the next action.
    overlapped: list[list[int]] = field(default_factory=list)


@dataclass(frozen=True)
class PieceCost:
    """What one microbatch costs in one piece, in any units that all pieces share."""

    forward: float = 1
    backward_input: float = 1
    backward_weight: float = 1
    transfer: float = 0
    memory: float = 1
    memory_until_weight: float | None = None
    forward_exchange: float = 0
    backward_exchange: float = 0


@dataclass
class ScheduleRequest:
    """What a schedule is made for. The last five matter only to one that searches."""

    stages: int = 1
    chunks: int = 1
    virtual_stages: int | None = None
    costs: list[PieceCost] = field(default_factory=list)
    memory_limit: float | None = None
    stage_of_piece: list[int] = field(default_factory=list)
    whole_share: PieceCost = field(default_factory=PieceCost)
    barrier: bool = True


@dataclass(frozen=True)
class Timing:
    """One simulated step, in the units of its costs. The lists are by stage."""

    makespan: float
    span: float
    bubble: float
    busy: list[float]
    peak_memory: list[float]
    spans: list[list[Span]]
    period: float | None


def make_schedule(name: str, request: ScheduleRequest) -> Schedule:
    """A verified schedule, by its name or from a .csv file."""
    return _core.make_schedule(name, request)


def add_schedule(name: str, generator: Callable[[ScheduleRequest], Schedule]) -> None:
    """Makes `name` known to make_schedule, and so to topologies. Call it on every rank."""
    _core.add_schedule(name, generator)


def schedule_names() -> list[str]:
    """The built-in names, then the added ones."""
    return _core.schedule_names()


def verify(schedule: Schedule) -> None:
    """Raises InputError for a missing, repeated or misordered action, or a deadlock."""
    _core.verify(schedule)


def equal_piece_costs(
    stage_of_piece: list[int], whole_share: PieceCost | None = None
) -> list[PieceCost]:
    """`whole_share` is one microbatch through all of a stage's pieces, which share it equally."""
    return _core.equal_piece_costs(stage_of_piece, whole_share or PieceCost())
