"""What a layer costs, from forwards on a few tokens."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
# The argument whose last dimension a product sums over.
_PRODUCTS = {aten.mm: 0, aten.bmm: 0, aten._grouped_mm: 0, aten.addmm: 1, aten.baddbmm: 1}


@dataclass(frozen=True)
class Cost:
    flops: float = 0
    saved_bytes: float = 0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.flops + other.flops, self.saved_bytes + other.saved_bytes)


class Meter(TorchDispatchMode):  # type: ignore[misc]  # mypy is told to skip torch
    """Counts the products, and what autograd saves apart from the parameters."""

    def __init__(self, is_parameter: Callable[[Tensor], bool]) -> None:
        super().__init__()
        self._is_parameter = is_parameter
        self._flops = 0
        self._saved: dict[int, int] = {}  # by address

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        if (factor := _PRODUCTS.get(operator.overloadpacket)) is not None:
            self._flops += 2 * args[factor].shape[-1] * result.numel()
        elif operator.overloadpacket == aten._scaled_dot_product_flash_attention_for_cpu:
            self._flops += 4 * args[1].shape[-2] * result[0].numel()
        return result

    def _save(self, tensor: Tensor) -> Tensor:
        if not self._is_parameter(tensor):
            storage = tensor.untyped_storage()
            self._saved[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    @contextmanager
    def measuring(self) -> Iterator[None]:
        hooks = torch.autograd.graph.saved_tensors_hooks(self._save, lambda tensor: tensor)
        with self, hooks, torch.enable_grad():
            yield

    def take(self) -> Cost:
        """Since the last call."""
        cost = Cost(self._flops, sum(self._saved.values()))
        self._flops, self._saved = 0, {}
        return cost


def extrapolate(measured: list[tuple[tuple[int, int], float]], length: int) -> float:
    """For one sample of `length`, from two inputs' shapes and totals. Attention is quadratic."""
    (short, of_short), (long, of_long) = [
        (tokens, total / rows) for (rows, tokens), total in measured
    ]
    square = (of_long / long - of_short / short) / (long - short)
    if square < 0:  # a part is the same for any length
        return max(0.0, of_long + max(0.0, of_long - of_short) / (long - short) * (length - long))
    return max(0.0, of_long / long + square * (length - long)) * length
