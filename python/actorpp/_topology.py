"""A topology as a path or as a dict of tables."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tomli_w

from actorpp import _core
from actorpp.errors import InputError

Topology = str | os.PathLike[str] | Mapping[str, Any]
#: Its relative paths start at the working directory, as those of a file there would.
DICT_NAME = Path("<topology>")


def _plain(value: Any, key: str) -> Any:
    if isinstance(value, Mapping):
        return {
            str(name): _plain(each, f"{key}.{name}".removeprefix("."))
            for name, each in value.items()
            if each is not None
        }
    if isinstance(value, list | tuple):
        return [_plain(each, key) for each in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, bool | int | float | str):
        return value
    if hasattr(value, "tolist"):
        return value.tolist()
    raise InputError(
        f"topology: {key}: is a {type(value).__name__}; give a number, text, a list or a dict"
    )


def file_and_text(topology: Topology) -> tuple[Path, str | None]:
    if isinstance(topology, Mapping):
        return DICT_NAME, tomli_w.dumps(_plain(topology, ""))
    if isinstance(topology, str | os.PathLike):
        return Path(topology), None
    raise InputError(f"topology: is a {type(topology).__name__}; give a path, or a dict of tables")


def as_list(overrides: Sequence[str]) -> list[str]:
    return [overrides] if isinstance(overrides, str) else list(overrides)


def load(topology: Topology, overrides: Sequence[str]) -> _core.Topology:
    file, text = file_and_text(topology)
    if text is None:
        return _core.Topology.load(file, as_list(overrides))
    return _core.Topology.parse(text, file, as_list(overrides))
