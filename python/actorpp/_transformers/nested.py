"""Arguments and results, however they are nested."""

import copy
from collections.abc import Callable, MutableMapping
from enum import Enum
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig

Path = tuple[Any, ...]
_LEAVES = (Tensor, nn.Module, PreTrainedConfig, Enum, type)


def mapped(value: Any, replace: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    """A copy of every container, with `replace(path, leaf)` for each leaf."""
    if isinstance(value, tuple | list):
        items = [mapped(each, replace, (*path, at)) for at, each in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, MutableMapping):
        table = copy.copy(value)
        for key, each in value.items():
            table[key] = mapped(each, replace, (*path, key))
        return table
    if hasattr(value, "__dict__") and not isinstance(value, _LEAVES) and not callable(value):
        holder = copy.copy(value)
        vars(holder).update(mapped(vars(value), replace, path))
        return holder
    return replace(path, value)


def leaves(value: Any) -> dict[Path, Any]:
    found: dict[Path, Any] = {}
    mapped(value, found.setdefault)
    return found


def tensors_in(value: Any) -> dict[Path, Tensor]:
    return {path: leaf for path, leaf in leaves(value).items() if isinstance(leaf, Tensor)}


def without_tensors(value: Any) -> Any:
    return mapped(value, lambda _, leaf: None if isinstance(leaf, Tensor) else leaf)
