"""Your own samples."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate

from actorpp import _core
from actorpp._instance import Values
from actorpp.errors import InputError


@dataclass(frozen=True)
class DataSource:
    """A map-style dataset, or a dict or a pair of tensors whose rows are the samples.

    The runtime decides the order, and which worker reads which. Every rank must have the same
    samples, and several threads read at once. A run resumes only on the same length and `version`.
    """

    samples: Any
    #: As a DataLoader's. A dict keeps its names, a pair is "x" and "y", and a tensor is "x".
    collate_fn: Callable[[list[Any]], Any] = default_collate
    version: str = ""


@dataclass(frozen=True)
class Data:
    """Each is a DataSource, or what one takes."""

    train: Any = None
    eval: Any = None


def as_batch(given: Any, what: str) -> Values:
    if isinstance(given, Tensor):
        return {"x": given}
    if hasattr(given, "_asdict"):
        given = given._asdict()
    elif isinstance(given, Sequence) and not isinstance(given, str) and len(given) in (1, 2):
        given = dict(zip("xy", given, strict=False))
    if not isinstance(given, Mapping):
        count = f" of {len(given)}" if isinstance(given, list | tuple) else ""
        raise InputError(
            f"{what}: is a {type(given).__name__}{count}; give a dict of tensors, a pair (x, y) or "
            "a tensor, as a DataSource's collate_fn can"
        )
    batch = {}
    for name, value in given.items():
        try:
            # A list of numbers in each sample is collated into a tensor for each of its places.
            by_place = isinstance(value, list) and isinstance(value[0], Tensor)
            batch[str(name)] = torch.stack(value, 1) if by_place else torch.as_tensor(value)
        except (TypeError, ValueError, RuntimeError, IndexError):
            raise InputError(
                f"{what}: {name!r} is a {type(value).__name__} that makes no tensor; leave it out, "
                "or convert it in the dataset or its collate_fn"
            ) from None
    return batch


def bind_source(given: Any, what: str) -> _core.DataSource:
    if given is None:
        return _core.DataSource()
    source = given if isinstance(given, DataSource) else DataSource(given)
    samples = source.samples
    is_pair = isinstance(samples, tuple) and [*map(torch.is_tensor, samples)] == [True, True]
    if is_pair or isinstance(samples, Mapping | Tensor):
        if source.collate_fn is not default_collate or source.version:
            raise InputError(
                f"{what}: tensors are batched by their rows and known by their contents; leave out "
                "collate_fn and version, or give a dataset"
            )
        return _core.DataSource(as_batch(samples, what))
    if isinstance(samples, str | torch.utils.data.IterableDataset) or not (
        hasattr(samples, "__len__") and hasattr(samples, "__getitem__")
    ):
        raise InputError(
            f"{what}: a {type(samples).__name__} is no map-style dataset; give one with __len__ "
            "and __getitem__, or hand each batch to step()"
        )

    def read(indices: Tensor) -> Values:
        places = indices.tolist()
        several = getattr(samples, "__getitems__", None)
        items = several(places) if several else [samples[place] for place in places]
        return as_batch(source.collate_fn(items), f"{what}'s batch")

    return _core.DataSource(len(samples), read, source.version)
