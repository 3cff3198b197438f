"""The embedding, the blocks and the head of a traced model, as layers.

What a model does around its blocks is never rewritten here. The embedding runs the model's own
forward with stubs for the blocks, and hands on what each stub was given. The head runs it again,
and the last stub answers with the real block's result. So does a block whose arguments the model
computes from earlier results.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from actorpp._instance import Instance, NamedTensor, Values, make_instance
from actorpp._transformers.nested import Path, leaves, mapped, tensors_in
from actorpp._transformers.skeleton import Skeleton
from actorpp._transformers.trace import Trace, Uncuttable, logits_of

# What the embedding hands on is named by this, and a bit for each argument that it serves.
SHARED = "shared "


class _Reached(Exception):
    """Ends the model's forward at the last block that is wanted."""


def _is_routed(block: nn.Module) -> set[int]:
    """Parameters in a list or a dict of modules, of which other input may use other ones."""
    lists = (nn.ModuleList, nn.ModuleDict)
    return {
        id(one) for each in block.modules() if isinstance(each, lists) for one in each.parameters()
    }


class Cut:
    """Layer 0 is the embedding, layer 1 + i is call i, and the last is the head."""

    def __init__(self, skeleton: Skeleton, trace: Trace) -> None:
        self.skeleton, self.trace = skeleton, trace
        calls = trace.calls
        self._origins = [trace.embedding, *(call.between for call in calls), trace.head]
        self._refuse_repeated_draws()

        self._owned = [set(each.stored) for each in self._origins]
        self._trained = set().union(*self._owned)
        for own, call in zip(self._owned[1:], calls, strict=False):
            given = [
                each for each in leaves(call.arguments).values() if isinstance(each, nn.Module)
            ]
            for module in call.block, *given:
                inner = {id(each) for each in (*module.parameters(), *module.buffers())}
                own |= inner & skeleton.entries.keys()
                self._trained |= inner - (call.unused - _is_routed(call.block))
        # Those that text never reaches stay as they are, as torch.optim would leave them.
        self._owned[0] |= skeleton.entries.keys() - set().union(*self._owned)

        self._slots: list[dict[Path, int]] = []
        bit = 1
        for call in calls:
            self._slots.append({path: bit << at for at, path in enumerate(call.from_embedding)})
            bit <<= len(call.from_embedding)
        #: By product, the last layer that reads it.
        self.last_readers = {
            name: layer
            for layer, origins in enumerate(self._origins)
            for name in origins.products.union(
                calls[layer - 1].products.values() if 0 < layer <= len(calls) else ()
            )
        }

    def _refuse_repeated_draws(self) -> None:
        seen: set[Any] = set()
        repeats = False
        for origins in self._origins:
            repeats |= not seen.isdisjoint(origins.nodes)
            seen |= origins.nodes
        inner = {each for call in self.trace.calls for each in call.block.modules()}
        outer = [each for each in self.skeleton.model.modules() if each not in inner]
        if repeats and any(isinstance(each, nn.Dropout) and each.p > 0 for each in outer):
            raise Uncuttable("it drops out values that it uses again after later blocks")

    def names(self) -> list[str]:
        paths = [call.path for call in self.trace.calls]
        # A looped model calls a block several times.
        turns = [paths[:at].count(path) for at, path in enumerate(paths)]
        blocks = [
            f"{path} ({turn + 1})" if turn else path
            for path, turn in zip(paths, turns, strict=True)
        ]
        return ["embedding", *blocks, "head"]

    def make(self, layer: int) -> Instance:
        """Its tensors are placeholders, until the library points them at its own memory."""
        calls = self.trace.calls
        call = calls[layer - 1] if 0 < layer <= len(calls) else None
        made: dict[int, Tensor] = {}
        absent: list[Tensor] = []

        def stand_in(tensor: Tensor) -> Tensor:
            key = id(tensor)
            own = key in self._owned[layer]
            values = tensor.data if own else tensor.new_zeros(()).expand(tensor.shape)
            if isinstance(tensor, nn.Parameter):
                values = nn.Parameter(values, own and key in self._trained and tensor.requires_grad)
            elif own:
                values = values.clone()
            made.update({key: values}) if own else absent.append(values)
            return values

        replays = call is None or bool(call.from_between)
        parts = (call.block, call.arguments) if call else (None, None)
        whole = (self.skeleton.model, [each.block for each in calls]) if replays else (None, [])
        (block, arguments), (model, blocks) = self.skeleton.copy((parts, whole), stand_in)
        given = [each for each in leaves(arguments).values() if isinstance(each, nn.Module)]
        stubbed = {each for other in blocks if other is not block for each in other.modules()}
        live = [*(model.modules() if model else []), *(block.modules() if block else [])]
        own_modules = set(block.modules()) if block else set()
        modules = [each for each in dict.fromkeys(live) if each not in stubbed - own_modules]
        modules += [each for other in given for each in other.modules()]
        tensors = [
            NamedTensor(entry.name, made[key], entry.buffer, entry.stays_fp32)
            for key, entries in self.skeleton.entries.items()
            if key in made
            for entry in entries
        ]
        replay = _Replay(self.trace, model, blocks, absent) if model else None
        if call:
            forward = partial(self._run_block, layer, block, arguments, replay)
        else:
            forward = partial(self._embed if layer == 0 else self._finish, replay)
        return make_instance(modules, tensors, forward)

    def _embed(self, replay: Any, values: Values) -> None:
        served: dict[Tensor, int] = {}

        def record(index: int, given: dict[Path, Any]) -> None:
            for path, bit in self._slots[index].items():
                if given[path] is not None:
                    served[given[path]] = served.get(given[path], 0) | bit

        replay.run(values, set(), len(self.trace.calls) - 1, record)
        values.update({f"{SHARED}{bits:x}": tensor for tensor, bits in served.items()})

    def _run_block(
        self, layer: int, block: nn.Module, arguments: Any, replay: Any, values: Values
    ) -> None:
        call, slots = self.trace.calls[layer - 1], self._slots[layer - 1]
        given = {path: values[name] for path, name in call.products.items()}
        if replay:
            found: dict[int, dict[Path, Any]] = {}
            replay.run(values, call.between.products, layer - 1, found.__setitem__)
            given |= {path: found[layer - 1][path] for path in call.from_between}
        for name in [name for name in values if name.startswith(SHARED)]:
            bits = int(name.removeprefix(SHARED), 16)
            given |= {path: values[name] for path, bit in slots.items() if bits & bit}
            if bits < 2 * max(slots.values(), default=0):  # no later block takes it
                del values[name]
        args, kwargs = mapped(arguments, given.get)
        made = tensors_in((type(block).forward(block, *args, **kwargs), (args, kwargs)))
        for name in [name for name in values if self.last_readers.get(name) == layer]:
            del values[name]
        values.update(
            {name: made[path] for path, name in call.makes.items() if name in self.last_readers}
        )

    def _finish(self, replay: Any, values: Values) -> None:
        logits = replay.run(values, self.trace.head.products, None, None)
        values.clear()
        values["logits"] = logits


class _Replay:
    """The model's forward, with stubs for its blocks and zeros for other layers' parameters."""

    def __init__(
        self, trace: Trace, model: nn.Module, blocks: list[nn.Module], absent: list[Tensor]
    ) -> None:
        self._trace, self._model, self._absent = trace, model, absent
        self._device = torch.device("cpu")
        for block in blocks:
            block.forward = self._stub

    def run(
        self,
        values: Values,
        products: set[str],
        last: int | None,
        record: Callable[[int, dict[Path, Any]], None] | None,
    ) -> Tensor | None:
        """Stubs answer with those of `products`. It stops before call `last`, or gives logits."""
        input_ids = values["input_ids"]
        if input_ids.device != self._device:
            self._device = input_ids.device
            kinds = {each.dtype for each in self._absent}
            zeros = {kind: torch.zeros((), dtype=kind, device=self._device) for kind in kinds}
            for each in self._absent:
                each.data = zeros[each.dtype].expand(each.shape)
        self._index, self._last, self._record = 0, last, record
        self._shape = input_ids.shape
        self._real = {name: values[name] for name in products}
        try:
            return logits_of(self._model, input_ids)
        except _Reached:
            return None
        finally:
            self._real, self._record = {}, None

    def _stub(self, *args: Any, **kwargs: Any) -> Any:
        index, self._index = self._index, self._index + 1
        call, given = self._trace.calls[index], leaves((args, kwargs))
        if self._record:
            self._record(index, given)
        if index == self._last:
            raise _Reached

        def answer(path: Path, leaf: Any) -> Any:
            if path not in call.likenesses:
                return leaf
            if (name := call.makes.get((0, *path))) in self._real:
                return self._real[name]
            likeness = call.likenesses[path]
            return given[likeness] if likeness in given else self._zeros(*likeness)

        return mapped(call.result, answer)

    def _zeros(self, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        (rows, tokens), (new_rows, new_tokens) = self._trace.shape, self._shape
        sizes = {rows: new_rows, tokens: new_tokens, rows * tokens: new_rows * new_tokens}
        shape = [sizes.get(size, size) for size in shape]
        return torch.zeros((), dtype=dtype, device=self._device).expand(shape)
