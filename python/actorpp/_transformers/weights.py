"""Between a folder's tensors and the model's, by transformers' own conversions."""

import copy
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from actorpp._transformers.skeleton import Skeleton
from actorpp.errors import InputError

CURE = 'Make config.json and [model.config] describe these weights, or set model.init = "random"'


class FolderWeights:
    """Reads a tensor only when it is asked for, from a mapping of its file."""

    def __init__(
        self, skeleton: Skeleton, files: list[Path], notify: Callable[[str], None]
    ) -> None:
        self._skeleton, self._folder = skeleton, files[0].parent
        opened: list[Any] = [safe_open(file, "pt") for file in files]
        self._files = {key: each for each in opened for key in each.keys()}  # noqa: SIM118
        self._readers: dict[str, Callable[[Callable[[str], Tensor]], Tensor]] = {}
        shapes, left_out = self._match()
        self._sources: dict[str, str] = {}
        for entries in skeleton.entries.values():
            self._choose([each.name for each in entries], entries[0].tensor, shapes)
        ignored = skeleton.meta._keys_to_ignore_on_load_unexpected or ()
        ignored = (*ignored, r"rotary_emb\.inv_freq$", r"position_ids$")
        if left_out := [key for key in left_out if not any(re.search(one, key) for one in ignored)]:
            notify(
                f"warning: the config has no place for {len(left_out)} of the tensors in "
                f"{self._folder}, such as {left_out[0]}; they are left out"
            )

    def __call__(self, name: str) -> Tensor:
        if name not in self._sources:
            return self._skeleton.initial_value(name, 0)
        return self._readers[self._sources[name]](self._stored)

    def _stored(self, key: str) -> Tensor:
        return self._files[key].get_tensor(key)

    def _heading(self, key: str) -> Tensor:
        return torch.empty(self._files[key].get_slice(key).get_shape(), device="meta")

    def _match(self) -> tuple[dict[str, torch.Size], list[str]]:
        """The shapes that the folder gives the model's tensors, and its keys that give none."""
        model = self._skeleton.meta
        wanted = model.state_dict()
        transforms = get_model_conversion_mapping(model)
        renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
        rename = partial(
            loading.rename_source_key,
            base_model_prefix=model.base_model_prefix,
            meta_state_dict=wanted,
        )
        groups: dict[str, list[tuple[str, str]]] = {}
        left_out = []
        for key in sorted(self._files, key=loading.dot_natural_key):
            name, pattern = rename(key, renamings, converters)
            if name not in wanted and key in wanted:
                name, pattern = key, None
            if name not in wanted:
                left_out.append(key)
            elif pattern is None:
                self._readers[name] = partial(lambda key, read: read(key), key)
            else:
                groups.setdefault(name, []).append((key, pattern))
        shapes = {name: reader(self._heading).shape for name, reader in self._readers.items()}
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
        for first, sources in groups.items():
            convert = partial(self._convert, by_pattern[sources[0][1]], first, sources)
            for name, heading in convert(self._heading).items():
                shapes[name] = heading.shape
                self._readers[name] = partial(lambda of, at, read: of(read)[at], convert, name)
        return shapes, left_out

    def _convert(
        self,
        converter: Any,
        first: str,
        sources: list[tuple[str, str]],
        read: Callable[[str], Tensor],
    ) -> dict[str, Tensor]:
        own, model = copy.deepcopy(converter), self._skeleton.meta
        for key, pattern in sources:
            own.add_tensor(first, key, pattern, partial(read, key))
        try:
            made = own.convert(first, model=model, config=model.config)
        except (RuntimeError, ValueError, KeyError, IndexError) as error:
            raise InputError(
                f"{self._folder}: its tensors make no {first}: {error}. {CURE}"
            ) from None
        return {name: each[0] if isinstance(each, list) else each for name, each in made.items()}

    def _choose(self, names: list[str], tensor: Tensor, shapes: dict[str, torch.Size]) -> None:
        stored = [name for name in names if name in shapes]
        if not stored:
            optional = self._skeleton.meta._keys_to_ignore_on_load_missing or ()
            if isinstance(tensor, torch.nn.Parameter) and not any(
                re.search(pattern, names[0]) for pattern in optional
            ):
                raise InputError(f"{self._folder}: the weights lack {names[0]}. {CURE}")
            return
        if shapes[stored[0]] != tensor.shape:
            grows = tensor is self._skeleton.meta.get_input_embeddings().weight
            hint = ". A larger vocabulary takes resize_token_embeddings, and a new folder"
            raise InputError(
                f"{self._folder}: {stored[0]} has the shape {list(shapes[stored[0]])}, but the "
                f"model needs {list(tensor.shape)}. {CURE}{hint if grows else ''}"
            )
        starts = (self._readers[name](self._stored).flatten()[:1024] for name in stored)
        if len(stored) > 1 and not all(map(partial(torch.equal, next(starts)), starts)):
            raise InputError(
                f"{self._folder}: {stored[0]} and {stored[1]} differ, and the config ties them; "
                "set tie_word_embeddings = false in [model.config]"
            )
        self._sources[names[0]] = stored[0]


def publisher(skeleton: Skeleton) -> Callable[[dict[str, Tensor]], dict[str, Tensor]] | None:
    """What save_pretrained does to the tensors, unless that is nothing."""
    publish = partial(loading.revert_weight_conversion, skeleton.meta)
    names = {entries[0].name for entries in skeleton.entries.values()}
    own = {name: each for name, each in skeleton.meta.state_dict().items() if name in names}
    published = publish(own)
    is_same = published.keys() == own.keys() and all(published[name] is own[name] for name in own)
    return None if is_same else publish
