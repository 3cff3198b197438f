"""One worker's copy of a layer, in the form that the library takes."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from actorpp.errors import RunError

Values = dict[str, Tensor]


@dataclass(frozen=True)
class NamedTensor:
    name: str
    tensor: Tensor
    buffer: bool = False
    stays_fp32: bool = False


Instance = tuple[list[NamedTensor], Callable[[Values], Values], Callable[[bool], None]]


def stored_tensors(root: nn.Module) -> list[NamedTensor]:
    """Those of its state_dict, once for each of their names."""
    found = []
    for path, module in root.named_modules(remove_duplicate=False):
        prefix = path and f"{path}."
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            is_norm = isinstance(module, nn.LayerNorm | nn.RMSNorm)
            found.append(NamedTensor(prefix + name, parameter, stays_fp32=is_norm))
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            if name not in module._non_persistent_buffers_set:
                found.append(NamedTensor(prefix + name, buffer, buffer=True))
    return found


def as_values(given: object, what: str) -> Values:
    if not isinstance(given, dict):
        raise RunError(f"{what} is a {type(given).__name__}; give a dict of tensors")
    for name, value in given.items():
        if not isinstance(name, str) or not isinstance(value, Tensor):
            raise RunError(f"{what} has a {type(value).__name__} as {name!r}; give it a tensor")
    return given


class Buffers:
    """The library stores the persistent ones. The others are constants, which follow the device."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        every = [
            (module, name, buffer)
            for module in modules
            for name, buffer in module.named_buffers(recurse=False)
        ]
        self._stored = [
            each for each in every if each[1] not in each[0]._non_persistent_buffers_set
        ]
        self._constants = [
            each[:2] for each in every if each[1] in each[0]._non_persistent_buffers_set
        ]
        self._device = torch.device("cpu")

    def follow(self, device: torch.device) -> None:
        if device != self._device:
            self._device = device
            for module, name in self._constants:
                module._buffers[name] = module._buffers[name].to(device)

    def take_assignments(self) -> None:
        """`self.count = self.count + 1` makes a new tensor, which the library would never see."""
        for module, name, stored in self._stored:
            if (assigned := module._buffers[name]) is not stored:
                stored.data.copy_(assigned.detach())
                module._buffers[name] = stored


def make_instance(
    modules: list[nn.Module], tensors: list[NamedTensor], forward: Callable[[Values], None]
) -> Instance:
    """`forward` changes the values in place. Training keeps each module in the mode it has now."""
    buffers = Buffers(modules)
    modes = [(module, module.training) for module in modules]

    def run(values: Values) -> Values:
        placed = (each for each in values.values() if each.dim() > 0)
        if (anchor := tensors[0].tensor if tensors else next(placed, None)) is not None:
            buffers.follow(anchor.device)
        forward(values)
        buffers.take_assignments()
        return as_values(values, "its result")

    def set_training(training: bool) -> None:
        for module, trains in modes:  # parents come first, and `train` reaches their children
            module.train(training and trains)

    return tensors, run, set_training
