"""Your own optimizer, or one of torch.optim's."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from actorpp import _core
from actorpp.errors import InputError

MakeOptimizer = Callable[[Iterable[Tensor]], torch.optim.Optimizer]


@dataclass(frozen=True)
class ParameterUpdate:
    """Elements of one parameter, as flat fp32 tensors. Under ZeRO they are not all of it."""

    name: str
    shape: list[int]  #: of the whole parameter
    weight: Tensor  #: to change in place
    gradient: Tensor  #: after clipping
    state: list[Tensor]  #: by the Optimizer's; they start at zero
    lr: float  #: after the topology's schedule, and its group's lr_scale
    number: int  #: of this update, from 1
    weight_decay: float


@dataclass(frozen=True)
class Optimizer:
    """Takes the place of optimizer.name. It must treat each element alone."""

    #: A name for each tensor that it keeps, which is sharded, saved and moved as AdamW's are.
    state: Sequence[str]
    #: It is called on several threads at once.
    update: Callable[[ParameterUpdate], None]


def _leaves_out(make: MakeOptimizer, key: str) -> bool:
    """What a plain function passes to its optimizer cannot be told from a default."""
    if isinstance(make, partial):
        return key not in make.keywords and _leaves_out(make.func, key)
    return isinstance(make, type)


class TorchOptimizer:
    """Runs a torch.optim optimizer on each shard, with the state that the library keeps for it."""

    def __init__(self, make: MakeOptimizer) -> None:
        self._make = make
        weight = torch.ones(4, 6, requires_grad=True)
        weight.grad = torch.ones(4, 6)
        example = make([weight])
        if not isinstance(example, torch.optim.Optimizer):
            raise InputError(f"optimizer: it gave a {type(example).__name__}; return torch.optim's")
        self._name = type(example).__name__
        if len(example.param_groups) > 1:
            raise InputError(
                f"optimizer: {self._name} has {len(example.param_groups)} parameter groups, and it "
                "gets one flat part at a time; give it one, and use the topology's optimizer.groups"
            )
        self._group = example.param_groups[0]
        if [id(each) for each in self._group["params"]] != [id(weight)]:
            raise InputError(
                f"optimizer: {self._name} was made for other parameters than it was given; pass "
                "the function's argument on to it"
            )
        try:
            example.step()
            kept = {name: each for name, each in example.state[weight].items() if each is not None}
            self._step = kept.pop("step", None)
            # A scalar, such as NAdam's mu_product, is kept with each element.
            self._is_scalar = {name: each.dim() == 0 for name, each in kept.items()}
            elementwise = self._shards_train_as_the_whole()
        except (RuntimeError, TypeError, ValueError, AttributeError, LookupError):
            elementwise = False
        if not elementwise:
            raise InputError(
                f"optimizer: {self._name} does not treat each element alone, and a worker may hold "
                "only part of a parameter; use another. Muon is built in, as "
                'optimizer.name = "muon"'
            )

    def bound(self) -> Optimizer:
        return Optimizer(list(self._is_scalar), self._update)

    def settings(self, topology: _core.Topology, stated: dict[str, Any]) -> list[str]:
        """Overrides that give the topology this one's rate and decay, unless it states its own."""
        for key in "name", "betas", "eps", "momentum":
            if f"optimizer.{key}" in topology.origins:
                topology.refuse(f"optimizer.{key}", f"{self._name} takes its place; remove it")
        overrides = []
        for key in "lr", "weight_decay":
            own = float(self._group.get(key, 0))
            if f"optimizer.{key}" not in topology.origins:
                overrides.append(f"optimizer.{key}={own!r}")
            elif own not in (0, stated[key]) and not _leaves_out(self._make, key):
                topology.refuse(
                    f"optimizer.{key}",
                    f"is {stated[key]}, and {self._name} has {own}; give it to {self._name} alone",
                )
        if "optimizer.decay_vectors" not in topology.origins:
            overrides.append("optimizer.decay_vectors=true")  # as torch.optim does
        return overrides

    def _update(self, part: ParameterUpdate) -> None:
        weight = part.weight.detach().requires_grad_()
        weight.grad = part.gradient
        optimizer = self._make([weight])
        optimizer.param_groups[0].update(lr=part.lr, weight_decay=part.weight_decay)
        state = optimizer.state[weight]
        stored = dict(zip(self._is_scalar, part.state, strict=True))
        if part.number > 1:  # at first it makes its own, which need not be zeros
            state |= {
                name: each[0].clone() if self._is_scalar[name] else each
                for name, each in stored.items()
            }
            if self._step is not None:
                on_device = self._group.get("capturable") or self._group.get("fused")
                step = torch.tensor(part.number - 1.0, device=weight.device if on_device else None)
                state["step"] = step if isinstance(self._step, Tensor) else part.number - 1
        optimizer.step()
        for name, each in stored.items():
            if state[name] is not each:
                each.copy_(state[name])

    def _shards_train_as_the_whole(self) -> bool:
        whole = torch.arange(24.0).view(4, 6).cos()
        flat = whole.flatten().clone()
        state = [torch.zeros(24) for _ in self._is_scalar]
        plain = self._make([whole.requires_grad_()])
        rate, decay = self._group["lr"], self._group.get("weight_decay", 0)
        for number in 1, 2, 3:
            gradient = torch.arange(24.0).mul(number * math.e).sin().mul(torch.arange(1.0, 25))
            whole.grad = gradient.view(4, 6).clone()
            plain.step()
            for run in slice(0, 7), slice(7, 24):
                shard = flat[run], gradient[run], [each[run] for each in state]
                self._update(ParameterUpdate("", [4, 6], *shard, rate, number, decay))
        return bool(torch.allclose(flat, whole.flatten(), rtol=1e-6, atol=1e-6))


def as_torch_optimizer(given: Any) -> TorchOptimizer | None:
    """None for no optimizer, or for our own kind."""
    if given is None or isinstance(given, Optimizer):
        return None
    if not callable(given):
        raise InputError(
            f"optimizer: is a {type(given).__name__}, and each worker needs its own; give its "
            "class, or a function such as `lambda parameters: torch.optim.Adam(parameters, 1e-3)`"
        )
    return TorchOptimizer(given)
