"""Another loss for a built-in model. docs/library.md describes it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum

from torch import Tensor


@dataclass(frozen=True)
class Completions:
    """A microbatch's sequences, in float64. The first two are [sequences, tokens]."""

    log_probs: Tensor
    mask: Tensor
    reference: Tensor | None


@dataclass(frozen=True)
class Sums:
    """Scalars, each summed over the microbatch. `metrics` go by the Objective's."""

    loss: Tensor
    metrics: Sequence[Tensor] = ()


class Mean(IntEnum):
    """What a step's sums are divided by."""

    OverRecords = 0
    OverTokens = 1


@dataclass(frozen=True)
class Objective:
    """What training minimizes in place of the cross-entropy. Autograd differentiates it."""

    sums: Callable[[Completions], Sums]
    metrics: Sequence[str] = ()
    uses_reference: bool = False
    mean: Mean = Mean.OverRecords
