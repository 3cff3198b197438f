"""The library's two errors, and the wording of those that cross between the languages."""

import re
import sys
import traceback
from pathlib import Path
from types import TracebackType

_PACKAGE = Path(__file__).parent
_OPTION = re.compile(r"RuntimeOptions::(\w+)")
_MEMBER = re.compile(r"\b(Model|Data|Runtime|Optimizer|Objective)::")
# A dict is handed over as TOML, whose lines its writer has never seen.
_LINE_OF_DICT = re.compile(r"<topology>(:\d+)*")


class InputError(ValueError):
    """A bad topology, file or argument. It says where, what was given and what to change."""


class RunError(RuntimeError):
    """A failure while running. One in your own code has its place and traceback in its text."""


def from_library(kind: str, text: bytes) -> Exception:
    words = _LINE_OF_DICT.sub("topology", text.decode(errors="replace"))
    words = _MEMBER.sub(r"\1.", _OPTION.sub(r"\1=", words))
    return {"InputError": InputError, "RunError": RunError}[kind](words)


def describe(error: BaseException, trace: TracebackType | None) -> str:
    """For an error that the library has caught: its traceback, from the user's own frames on."""
    if isinstance(error, InputError | RunError):
        return str(error)
    while trace and trace.tb_next and Path(trace.tb_frame.f_code.co_filename).parent == _PACKAGE:
        trace = trace.tb_next
    return "\n" + "".join(traceback.format_exception(type(error), error, trace)).rstrip()


def print_warning(line: str) -> None:
    sys.stderr.write(f"actorpp: {line}\n")
