"""Follows one forward, to learn which blocks a model calls and where their arguments come from."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from actorpp._transformers.costs import Cost, Meter
from actorpp._transformers.nested import Path, leaves, mapped, tensors_in, without_tensors
from actorpp._transformers.skeleton import Skeleton


class Uncuttable(Exception):
    """Its text is the reason."""


@dataclass
class Origins:
    """What the model's own code, outside the blocks, has computed some tensors from."""

    products: set[str] = field(default_factory=set)  # by their names
    stored: set[int] = field(default_factory=set)  # by their ids in the skeleton
    nodes: set[Any] = field(default_factory=set)  # of autograd's graph


@dataclass
class Call:
    """One call of a block. A product is a tensor that a block has made."""

    path: str
    block: nn.Module
    arguments: Any  # (args, kwargs), without their tensors
    # Each tensor argument is in one of these three, and each None in one of the last two.
    products: dict[Path, str] = field(default_factory=dict)
    from_embedding: list[Path] = field(default_factory=list)
    from_between: list[Path] = field(default_factory=list)  # computed from products
    between: Origins = field(default_factory=Origins)
    result: Any = None  # without its tensors
    #: By their paths in (result, arguments), since a block may leave them in a container.
    makes: dict[Path, str] = field(default_factory=dict)
    #: For each tensor of the result: an argument that looks like it, or else its shape and type.
    likenesses: dict[Path, Path | tuple[torch.Size, torch.dtype]] = field(default_factory=dict)
    unused: set[int] = field(default_factory=set)  # parameters
    writes_inputs: bool = False
    twin: int = 0  # the first call that does the same work
    cost: Cost = field(default_factory=Cost)


@dataclass
class Trace:
    shape: tuple[int, int]
    calls: list[Call] = field(default_factory=list)
    embedding: Origins = field(default_factory=Origins)
    head: Origins = field(default_factory=Origins)
    embedding_cost: Cost = field(default_factory=Cost)
    head_cost: Cost = field(default_factory=Cost)
    sizes: dict[str, int] = field(default_factory=dict)  # of the products, in bytes
    embedded_bytes: dict[int, int] = field(default_factory=dict)  # by the last call that takes them
    vocab_size: int = 0


def logits_of(model: nn.Module, input_ids: Tensor) -> Tensor:
    return model(input_ids=input_ids, use_cache=False, return_dict=True).logits


def example_tokens(skeleton: Skeleton, shape: tuple[int, int]) -> Tensor:
    rows = min(skeleton.model.get_input_embeddings().weight.shape[0], 200)
    return (torch.arange(shape[0] * shape[1]) * 37 % (rows - rows // 8) + rows // 8).view(shape)


def block_lists(model: nn.Module) -> list[str]:
    """The outermost lists of modules: those of the model's pipeline plan first, then by size."""
    lists = {path: each for path, each in model.named_modules() if isinstance(each, nn.ModuleList)}
    lists = {
        path: each
        for path, each in lists.items()
        if not path.startswith(tuple(f"{other}." for other in lists))
    }
    planned = tuple(getattr(model.config.get_text_config(), "base_model_pp_plan", None) or ())
    of_decoder = set(model.get_decoder().modules())

    def likelihood(path: str) -> tuple[bool, bool, int]:
        size = sum(each.numel() for each in lists[path].parameters())
        return lists[path] in of_decoder, path.rpartition(".")[2] in planned, size

    return sorted(lists, key=likelihood, reverse=True)


@contextmanager
def calls_go_to(blocks: Iterable[nn.Module], forward: Callable[..., Any]) -> Iterator[None]:
    """`forward` gets the block, and then its arguments."""
    blocks = set(blocks)
    for block in blocks:
        block.forward = partial(forward, block)
    try:
        yield
    finally:
        for block in blocks:
            del block.forward


def _signature(block: nn.Module, arguments: Any, index: int) -> str:
    """Blocks with the same one do the same work. A block's own number does not count."""

    def settings(module: nn.Module) -> list[Any]:
        plain = (bool, int, float, str, type(None))
        return [
            (name, each)
            for name, each in vars(module).items()
            if isinstance(each, plain) and not (name.startswith("layer_i") and each == index)
        ]

    shapes = {path: getattr(each, "shape", each) for path, each in leaves(arguments).items()}
    modules = [(type(each), settings(each)) for each in block.modules()]
    return repr([modules, [each.shape for each in block.parameters()], shapes])


class _Tracer:
    def __init__(self, skeleton: Skeleton, list_path: str, shape: tuple[int, int]) -> None:
        self._skeleton = skeleton
        members = skeleton.model.get_submodule(list_path)
        self._places = {block: place for place, block in reversed(list(enumerate(members)))}
        self._list_path = list_path
        self._meter = Meter(skeleton.is_placeholder)
        self._trace = Trace(shape)
        self._names: dict[Tensor, str] = {}  # of the products
        self._names_by_node: dict[Any, str] = {}
        self._last_takers: dict[Tensor, int] = {}
        self._twins: dict[str, tuple[int, Any]] = {}

    def run(self) -> Trace:
        trace, model = self._trace, self._skeleton.model
        with self._meter.measuring(), calls_go_to(self._places, self._call):
            logits = logits_of(model, example_tokens(self._skeleton, trace.shape))
        if logits.dim() != 3 or logits.shape[:2] != trace.shape:
            raise Uncuttable("its logits are not one row for each token")
        trace.head = self._origins([logits])
        trace.head_cost += self._meter.take() + Cost(saved_bytes=logits.nbytes)
        trace.vocab_size = logits.shape[2]
        for tensor, index in self._last_takers.items():
            trace.embedded_bytes[index] = trace.embedded_bytes.get(index, 0) + tensor.nbytes
        return trace

    def _origins(self, tensors: Iterable[Tensor]) -> Origins:
        found = Origins()
        pending = [get_gradient_edge(each).node for each in tensors if each.requires_grad]
        while pending:
            node = pending.pop()
            if node in self._names_by_node:
                found.products.add(self._names_by_node[node])
            elif hasattr(node, "variable"):
                found.stored |= {id(node.variable)} & self._skeleton.entries.keys()
            elif node is not None and node not in found.nodes:
                found.nodes.add(node)
                pending += [each for each, _ in node.next_functions]
        return found

    def _sort_arguments(self, call: Call, arguments: Any) -> None:
        for path, leaf in leaves(arguments).items():
            if leaf is None:
                call.from_embedding.append(path)  # a mask may be left out only for short samples
            elif not isinstance(leaf, Tensor):
                continue
            elif leaf in self._names:
                call.products[path] = self._names[leaf]
            else:
                origins = self._origins([leaf])
                whole = call.between if origins.products else self._trace.embedding
                (call.from_between if origins.products else call.from_embedding).append(path)
                whole.products |= origins.products
                whole.stored |= origins.stored
                whole.nodes |= origins.nodes
                if not origins.products:
                    self._last_takers[leaf] = len(self._trace.calls)

    def _compute(self, call: Call, args: Any, kwargs: Any) -> Any:
        """A large model's blocks take long, so one of each kind will do."""
        calls, block = self._trace.calls, call.block
        given = tensors_in((args, kwargs))
        signature = _signature(block, (args, kwargs), self._places[block])
        if signature in self._twins:
            call.twin, result = self._twins[signature]
            twin = calls[call.twin]
            pairs = zip(block.parameters(), twin.block.parameters(), strict=True)
            call.unused = {id(own) for own, other in pairs if id(other) in twin.unused}
            call.cost, call.writes_inputs = twin.cost, twin.writes_inputs
            return result
        versions = [each._version for each in given.values()]
        result = type(block).forward(block, *args, **kwargs)
        call.twin, call.cost = len(calls), self._meter.take()
        call.writes_inputs = versions != [each._version for each in given.values()]
        after = tensors_in((args, kwargs))
        used = self._origins([*tensors_in(result).values(), *after.values()]).stored
        call.unused = {id(each) for each in block.parameters()} - used
        if after.keys() == given.keys() and all(after[path] is given[path] for path in given):
            self._twins[signature] = len(calls), result
        return result

    def _call(self, block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        trace = self._trace
        if trace.calls:
            trace.head_cost += self._meter.take()
        else:
            trace.embedding_cost = self._meter.take()
        path = f"{self._list_path}.{self._places[block]}"
        call = Call(path, block, without_tensors((args, kwargs)))
        self._sort_arguments(call, (args, kwargs))
        given = tensors_in((args, kwargs))

        def as_product(_: Path, leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            # Not a leaf of autograd's, since the model may change it in place.
            return leaf.detach().requires_grad_(leaf.is_floating_point()).clone()

        result = mapped(self._compute(call, args, kwargs), as_product)
        call.result = without_tensors(result)
        for place, tensor in tensors_in(result).items():
            look = tensor.shape, tensor.dtype
            alike = (at for at, each in given.items() if (each.shape, each.dtype) == look)
            call.likenesses[place] = next(alike, look)
        known = set(given.values())
        for place, tensor in tensors_in((result, (args, kwargs))).items():
            if tensor in known or tensor in self._names:
                continue
            name = self._names[tensor] = f"{len(trace.calls)}.{len(call.makes)}"
            call.makes[place] = name
            trace.sizes[name] = tensor.nbytes
            if tensor.requires_grad:
                self._names_by_node[get_gradient_edge(tensor).node] = name
        trace.calls.append(call)
        return result


def trace_model(skeleton: Skeleton, shapes: list[tuple[int, int]]) -> list[Trace]:
    """One for each shape of input. They differ only in their sizes."""
    for list_path in block_lists(skeleton.model):
        if (first := _Tracer(skeleton, list_path, shapes[0]).run()).calls:
            break
    else:
        raise Uncuttable("its forward calls no list of blocks")
    traces = [first, *(_Tracer(skeleton, list_path, shape).run() for shape in shapes[1:])]

    def outline(trace: Trace) -> list[Any]:
        return [(call.path, leaves(call.arguments), call.products) for call in trace.calls]

    if any(outline(other) != outline(first) for other in traces[1:]):
        raise Uncuttable("what it passes to its blocks, beside tensors, changes with the input")
    return traces
