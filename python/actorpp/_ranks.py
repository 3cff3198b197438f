"""The ranks of this process's runtimes, and how they leave together."""

import atexit
import contextlib
import math
import os
import signal
import sys
import threading
import zlib
from collections.abc import Callable
from functools import partial
from types import TracebackType
from typing import Any

from actorpp import _core
from actorpp.errors import InputError

#: How long a rank that has failed waits for the others to exit, before it aborts the job.
EXIT_SECONDS = 10

#: Each runtime's finalizer. Once it has run, the other ranks stop waiting for this one.
closers: list[Any] = []
_groups: list[int] = []  # a communicator of our own for each group of ranks that has trained
_started_mpi = False
_has_left = False
_has_lost_rank = False


def handle_of(comm: Any) -> int | None:
    """The Fortran handle of mpi4py's `comm`, or of the world; None for this process alone."""
    global _started_mpi
    if comm is None:
        handle, started = _core.join_world()
        _started_mpi |= started
    elif not hasattr(comm, "py2f"):
        raise InputError(f"comm: is a {type(comm).__name__}; give a communicator of mpi4py's")
    elif not _core.mpi_runs():
        raise InputError(
            f"comm: the MPI that actorpp links, {_core.versions().mpi}, is not running; mpi4py "
            "must have started that same MPI"
        )
    elif not comm or comm.Is_inter():
        raise InputError("comm: is null or an intercommunicator; give the group that trains")
    else:
        handle = comm.py2f()
    if handle is not None and not any(_core.has_same_ranks(handle, each) for each in _groups):
        if not _groups:  # the script may have set a hook of its own since the import
            sys.excepthook = _reporting_once(sys.excepthook)
        _groups.append(_core.duplicate(handle))
    return handle


def size_of(handle: int | None) -> int:
    return 1 if handle is None else _core.rank_and_size(handle)[1]


def note_lost_rank() -> None:
    global _has_lost_rank
    _has_lost_rank = True


def _leave(number: int, seconds: float) -> list[list[int]] | None:
    """Each group's numbers, once all of its ranks are leaving; None if they do not come."""
    global _has_left
    _has_left = True
    if _has_lost_rank:
        return None
    for close in list(closers):
        close()
    return _core.gather_numbers(_groups, number, seconds) if _core.mpi_runs() else []


def _abort() -> None:
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    if _core.mpi_runs():
        _core.abort(1)
    os.kill(os.getpid(), signal.SIGKILL)  # before MPI has started, mpirun overlooks a mere exit


def _join_others(report: Callable[[], object]) -> bool:
    """Whether there are any. They may be waiting for this rank in their first Runtime."""

    def give_up() -> None:
        report()
        _abort()

    if not _groups:
        limit = threading.Timer(EXIT_SECONDS, give_up)
        limit.start()
        with contextlib.suppress(InputError):
            handle_of(None)
        limit.cancel()
    return bool(_groups)


Hook = Callable[[type[BaseException], BaseException, TracebackType | None], object]


def _reporting_once(report: Hook) -> Hook:
    """Of the ranks that end with the same error, the first prints it. None is left waiting."""

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        goes_on = hasattr(sys, "ps1") or sys.flags.inspect
        if goes_on or _has_left or not _join_others(partial(report, kind, error, trace)):
            report(kind, error, trace)
            return
        number = 1 + zlib.crc32(repr(error).encode(errors="replace"))
        gathered = _leave(number, EXIT_SECONDS)
        ranks = [_core.rank_and_size(group)[0] for group in _groups if gathered]
        if not any(number in each[:rank] for each, rank in zip(gathered or [], ranks, strict=True)):
            report(kind, error, trace)
        if gathered is None:
            _abort()

    return hook


sys.excepthook = _reporting_once(sys.excepthook)


@atexit.register
def _exit() -> None:
    if not _has_left and _leave(0, math.inf) is None:
        _abort()
    if _started_mpi and _core.mpi_runs():
        _core.finalize()
