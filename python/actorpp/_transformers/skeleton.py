"""A whole model that takes no memory for its parameters, and copies of its parts."""

import copy
import json
import mmap
import tempfile
import threading
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from actorpp._instance import NamedTensor, stored_tensors

IMPLEMENTATION_KEYS = ("attn_implementation", "experts_implementation")
MAP_NORESERVE = 0x4000  # Python names it only from 3.13 on
DRAWN_ELEMENTS = 1 << 22
MOST_OFFSET = 1 << 16

# transformers patches torch while it builds or initializes, and both draw from the one generator.
_lock = threading.RLock()


@contextmanager
def quietly_seeded(seed: int) -> Iterator[None]:
    """Leaves the client's random numbers as they were, and prints no advice on every rank."""
    with _lock, torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        verbosity = transformers.logging.get_verbosity()
        transformers.logging.set_verbosity_error()
        torch.default_generator.manual_seed(seed)
        try:
            yield
        finally:
            transformers.logging.set_verbosity(verbosity)


def read_config(values: dict[str, Any]) -> transformers.PreTrainedConfig:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(values))
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    config.name_or_path = ""
    return config


def build_on_meta(values: dict[str, Any]) -> transformers.PreTrainedModel:
    """Only its buffers have values, as in from_pretrained before the weights are read."""
    chosen = {key: values[key] for key in IMPLEMENTATION_KEYS if key in values}
    config = read_config({key: each for key, each in values.items() if key not in chosen})
    # SDPA would leave the cap out.
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        chosen.setdefault("attn_implementation", "eager")
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, trust_remote_code=False, **chosen
        )
    # Grouped products need rows of whole 16-byte words.
    experts = [each for name, each in model.named_parameters() if "experts" in name]
    if any(size % 8 for each in experts if each.dim() == 3 for size in each.shape[1:]):
        model.set_experts_implementation(chosen.get("experts_implementation", "eager"))
    for parameter in model.parameters():
        parameter._is_hf_initialized = True
    made: dict[Tensor, Tensor] = {}
    for module in model.modules():
        module._is_hf_initialized = False
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            if buffer.is_meta:
                module._buffers[name] = made.setdefault(
                    buffer, torch.zeros_like(buffer, device="cpu")
                )
    model.initialize_weights()
    return model


class Placeholders:
    """Stand-ins for parameters, all views of one mapping. Only its start has been written."""

    def __init__(self, most_elements: int, mean: float, deviation: float) -> None:
        size = 4 * (most_elements + MOST_OFFSET)
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE
        self._pool = torch.frombuffer(mmap.mmap(-1, size, flags), dtype=torch.float32)
        self._pool[:DRAWN_ELEMENTS].normal_(mean, deviation)

    def view(self, name: str, like: Tensor) -> Tensor:
        first = zlib.crc32(name.encode()) % MOST_OFFSET // 16 * 16
        return self._pool[first : first + like.numel()].view(like.shape).data

    def has(self, tensor: Tensor) -> bool:
        return bool(0 <= tensor.data_ptr() - self._pool.data_ptr() < self._pool.nbytes)


class Skeleton:
    """`model` runs on the CPU, with placeholders for its parameters."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.meta = build_on_meta(values)
        self.config = self.meta.config
        self._shared = [each.config for each in self.meta.modules() if hasattr(each, "config")]
        parameters = dict(self.meta.named_parameters())
        sizes = [each.numel() for each in parameters.values()]
        width = self.meta.get_input_embeddings().weight.shape[-1]
        vectors = [each.numel() for each in parameters.values() if each.dim() <= 1]
        self._pools = (
            Placeholders(max(vectors, default=1), 0.7, 0.2),
            Placeholders(max(sizes), 0, width**-0.5),
        )
        self.parameter_count = sum(sizes)
        # As after from_pretrained, every real parameter is trained.
        stand_ins = {
            id(each): nn.Parameter(self._pools[each.dim() > 1].view(name, each))
            if each.is_floating_point()
            else nn.Parameter(torch.zeros_like(each, device="cpu"), requires_grad=False)
            for name, each in parameters.items()
        }
        memo = stand_ins | self._kept(self.meta)
        self.model = copy.deepcopy(self.meta, memo).train()

        #: Each stored tensor's names, by its id. The first is the one that a folder has it under.
        self.entries: dict[int, list[NamedTensor]] = {}
        copies = self.meta.get_expanded_tied_weights_keys(all_submodels=True)
        for each in sorted(stored_tensors(self.model), key=lambda each: each.name in copies):
            self.entries.setdefault(id(each.tensor), []).append(each)

    def _kept(self, model: nn.Module) -> dict[int, Any]:
        return {id(each): each for each in (*self._shared, *model.buffers())}

    def is_placeholder(self, tensor: Tensor) -> bool:
        return any(pool.has(tensor) for pool in self._pools)

    def copy(self, value: Any, stand_in: Callable[[Tensor], Tensor]) -> Any:
        """Of anything that refers to `model`'s modules, with new parameters and stored buffers."""
        return copy.deepcopy(value, _Memo(self._kept(self.model), self.entries, stand_in))

    def initial_value(self, name: str, seed: int) -> Tensor:
        """What transformers would initialize it with. It depends only on the seed and the name."""
        path, _, attribute = name.rpartition(".")
        words = path.split(".") if path else []
        chain = [self.meta.get_submodule(".".join(words[:end])) for end in range(len(words) + 1)]
        with quietly_seeded(zlib.crc32(f"{seed} {name}".encode())), torch.no_grad():
            kept = getattr(chain[-1], attribute)
            if not isinstance(kept, nn.Parameter):
                return kept.clone()
            made = nn.Parameter(torch.zeros_like(kept, device="cpu"), requires_grad=False)
            setattr(chain[-1], attribute, made)
            try:
                # From the module outwards, each by the innermost model that holds it.
                for end in range(len(chain), 0, -1):
                    owners = [m for m in chain[:end] if isinstance(m, transformers.PreTrainedModel)]
                    owners[-1]._init_weights(chain[end - 1])
                return getattr(chain[-1], attribute).data
            finally:
                setattr(chain[-1], attribute, kept)


class _Memo(dict[int, Any]):
    """deepcopy's, which makes a stand-in for a stored tensor only if it is reached."""

    def __init__(
        self,
        kept: dict[int, Any],
        entries: dict[int, list[NamedTensor]],
        stand_in: Callable[[Tensor], Tensor],
    ) -> None:
        super().__init__({key: each for key, each in kept.items() if key not in entries})
        self._entries, self._stand_in = entries, stand_in

    def get(self, key: int, default: Any = None) -> Any:
        if key in self._entries and key not in self:
            self[key] = self._stand_in(self._entries[key][0].tensor)
        return super().get(key, default)
