"""Your own torch.nn layers and loss."""

import copy
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from actorpp._instance import Instance, Values, make_instance, stored_tensors
from actorpp.errors import InputError, RunError

Make: TypeAlias = Callable[[], nn.Module] | nn.Module


@dataclass(frozen=True)
class Layer:
    """A layer that reads and sets named values, which start as the batch's tensors.

    `forward(module, values)` changes the dict in place, and gets what `make` returned. Without
    `make`, it is `forward(values)`.
    """

    make: Make | None = None
    forward: Callable[..., object] | None = None


@dataclass(frozen=True)
class Model:
    """Layers in order, and a loss. A parameter is named "LAYER.NAME".

    A layer is a function that returns a new module each time, a module to copy, or a Layer. A
    module replaces the value "x", unless the argument of its forward is named `values`. Every
    worker has its own modules, so these functions are called on several threads.
    """

    layers: Mapping[str, Make | Layer] | nn.Sequential
    #: From the last layer's values to the mean over one microbatch.
    loss: Callable[[Values], Tensor]
    #: What `loss` is a mean over, such as the tokens that are not padding. None: the samples.
    count: Callable[[Values], int | Tensor] | None = None
    #: How many of those the model gets right, for an evaluation's accuracy.
    correct: Callable[[Values], int | Tensor] | None = None
    #: From a parameter to the one whose weights it shares.
    tied: Mapping[str, str] = field(default_factory=dict)
    #: Initial parameters and buffers. The others start as they are made, from train.seed.
    weights: Mapping[str, Tensor] = field(default_factory=dict)


# The library points a module's tensors at its own memory, so no two workers can have the same.
_adopted = WeakIdKeyDictionary()


def _replace_x(module: nn.Module, values: Values) -> None:
    if "x" not in values:
        raise RunError(
            f'there is no value "x", but only {", ".join(values) or "none"}; name the input "x", '
            "or give the layer a forward with actorpp.Layer"
        )
    values["x"] = module(values["x"])


def _usual_forward(module: nn.Module) -> Callable[[nn.Module, Values], object]:
    takes_values = list(inspect.signature(module.forward).parameters)[:1] == ["values"]
    return nn.Module.__call__ if takes_values else _replace_x


def _make_module(make: Make) -> nn.Module:
    if not isinstance(make, nn.Module):
        try:
            return make()
        except TypeError as error:
            if error.__traceback__ and error.__traceback__.tb_next:  # from within it
                raise
            raise InputError(
                f"{error}; a function must make a module from no arguments, and one that computes "
                "goes in actorpp.Layer(forward=...)"
            ) from None
    for name, each in make.named_parameters():
        if each._backward_hooks:
            raise InputError(
                f"its {name} has a hook, which a copy would lose; give a function that makes the "
                "module and registers the hook"
            )
    return copy.deepcopy(make)


def _instance_of(layer: Layer) -> Instance:
    module = nn.Module()
    call = layer.forward
    if layer.make is not None:
        module = _make_module(layer.make)
        if not isinstance(module, nn.Module):
            raise InputError(f"it gave a {type(module).__name__}; return a torch.nn.Module")
        call = partial(layer.forward or _usual_forward(module), module)
    if call is None:
        raise InputError("it has neither make nor forward; give it one")
    tensors = stored_tensors(module)
    if lazy := next((each.name for each in tensors if nn.parameter.is_lazy(each.tensor)), None):
        raise InputError(f"its {lazy} has no shape yet; use a module that is not lazy")
    if shared := next((each.name for each in tensors if each.tensor in _adopted), None):
        raise InputError(
            f"it gave the same {shared} before, and each worker needs its own; make a new module "
            "each time, or give the module in place of the function, and it is copied"
        )
    _adopted.update({each.tensor: True for each in tensors})

    def forward(values: Values) -> None:
        result = call(values)
        if isinstance(result, Mapping):
            values.update(result)
        elif result is not None:
            raise RunError(
                f"its forward returned a {type(result).__name__}; set the result in the dict "
                "that it was given"
            )

    return make_instance(list(module.modules()), tensors, forward)


def _shared_parameters(layers: Mapping[str, Layer]) -> dict[str, str]:
    """Modules that are given whole may share parameters, which their copies would not."""
    first: dict[int, str] = {}
    tied = {}
    for prefix, layer in layers.items():
        for name, each in (
            layer.make.named_parameters() if isinstance(layer.make, nn.Module) else []
        ):
            if (owner := first.setdefault(id(each), f"{prefix}.{name}")) != f"{prefix}.{name}":
                tied[f"{prefix}.{name}"] = owner
    return tied


def _refuse_shared_buffers(layers: Mapping[str, Layer]) -> None:
    first: dict[int, str] = {}
    for prefix, layer in layers.items():
        for each in stored_tensors(layer.make) if isinstance(layer.make, nn.Module) else []:
            if each.buffer and (owner := first.setdefault(id(each.tensor), prefix)) != prefix:
                raise InputError(
                    f'Model.layers: "{owner}" and "{prefix}" share the buffer {each.name}, and '
                    "only parameters can be tied; make them one layer, or register a constant "
                    "with persistent=False"
                )


def _given_layers(model: Model) -> dict[str, Layer]:
    given: Any = model.layers
    if isinstance(given, nn.Sequential):
        if type(given).forward is not nn.Sequential.forward:
            raise InputError(
                f"Model.layers: a {type(given).__name__} has a forward of its own, which its "
                "layers alone would not run; make it one layer of a dict"
            )
        given = given._modules
    if not hasattr(given, "items"):
        raise InputError(f"Model.layers: is a {type(given).__name__}; give a dict, by their names")
    return {
        str(name): each if isinstance(each, Layer) else Layer(each) for name, each in given.items()
    }


def _giving_tensor(function: Callable[[Values], Any], values: Values) -> Tensor:
    result = function(values)
    if not isinstance(result, Tensor | int | float):
        raise RunError(f"gave a {type(result).__name__}; return a tensor of one number")
    return torch.as_tensor(result)


def bind_model(model: Model) -> tuple[object, ...]:
    if not isinstance(model, Model):
        raise InputError(f"model: is a {type(model).__name__}; give an actorpp.Model")
    if isinstance(model.loss, nn.modules.loss._Loss):
        raise InputError(
            f"Model.loss: a {type(model.loss).__name__} takes two tensors, not a dict; give "
            '`lambda values: loss(values["x"], values["y"])`'
        )
    layers = _given_layers(model)
    _refuse_shared_buffers(layers)
    count = model.count
    return (
        [(name, partial(_instance_of, layer)) for name, layer in layers.items()],
        partial(_giving_tensor, model.loss) if callable(model.loss) else None,
        count and (lambda batch: int(count(batch))),
        model.correct and partial(_giving_tensor, model.correct),
        _shared_parameters(layers) | dict(model.tied),
        {name: torch.as_tensor(each) for name, each in model.weights.items()},
    )
