"""model.backend = "transformers": any causal language model, cut into that library's layers."""

import functools
import json
import tomllib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from actorpp import _core
from actorpp._instance import Instance
from actorpp._transformers import checks
from actorpp._transformers.costs import Cost, extrapolate
from actorpp._transformers.layers import Cut
from actorpp._transformers.skeleton import IMPLEMENTATION_KEYS, Skeleton, quietly_seeded
from actorpp._transformers.trace import Trace, Uncuttable, trace_model
from actorpp._transformers.weights import FolderWeights, publisher

# Primes, so that a tensor's dimension of samples or tokens is told from a width.
TRACED_SHAPES = [(3, 7), (2, 11)]

Weights = Callable[[str], Tensor]


@dataclass
class Part:
    layer: tuple[str, Callable[[], Instance]]
    writes_inputs: bool
    twin: int
    forward_flops: float
    saved_bytes: int
    output_bytes: int


@dataclass
class CausalLm:
    """As in actorpp/transformers_backend.hpp."""

    config_json: str
    vocab_size: int
    max_positions: int | None
    parts: list[Part]
    initialize: Callable[[int], Weights]
    open: Callable[[list[Path], Callable[[str], None]], Weights]
    publish: Callable[[dict[str, Tensor]], dict[str, Tensor]] | None


@functools.lru_cache(maxsize=2)
def _skeleton_of(config_json: str) -> Skeleton:
    with quietly_seeded(0):
        return Skeleton(json.loads(config_json))


@functools.lru_cache(maxsize=2)
def _cut_of(skeleton: Skeleton) -> tuple[Cut, list[Trace]]:
    with quietly_seeded(0), torch.inference_mode(False):
        # So that autograd shows which layers read them.
        inner = {
            one
            for each in skeleton.model.modules()
            if isinstance(each, torch.nn.ModuleList)
            for one in each.buffers()
        }
        for first, *_ in skeleton.entries.values():
            if first.buffer and first.tensor.is_floating_point() and first.tensor not in inner:
                first.tensor.requires_grad_()
        traces = trace_model(skeleton, TRACED_SHAPES)
        cut = Cut(skeleton, traces[0])
        checks.compare_with_unsplit(cut)
    return cut, traces


def _costs(trace: Trace) -> list[Cost]:
    return [trace.embedding_cost, *(call.cost for call in trace.calls), trace.head_cost]


def _handed_on_bytes(cut: Cut, trace: Trace, layer: int) -> int:
    made = (name for call in trace.calls[:layer] for name in call.makes.values())
    products = sum(trace.sizes[name] for name in made if cut.last_readers.get(name, 0) > layer)
    return products + sum(size for last, size in trace.embedded_bytes.items() if last >= layer)


def _parts(cut: Cut, traces: list[Trace], seq_len: int) -> list[Part]:
    def for_sample(totals: list[float]) -> float:
        return extrapolate(list(zip(TRACED_SHAPES, totals, strict=True)), seq_len)

    calls = [None, *cut.trace.calls, None]
    costs = zip(*map(_costs, traces), strict=True)
    return [
        Part(
            layer=(name, partial(cut.make, layer)),
            # The model's own code may change a block's result.
            writes_inputs=call is None or call.writes_inputs or bool(call.from_between),
            twin=call.twin + 1 if call else layer,
            forward_flops=for_sample([each.flops for each in cost]),
            saved_bytes=int(for_sample([each.saved_bytes for each in cost])),
            output_bytes=int(for_sample([_handed_on_bytes(cut, each, layer) for each in traces])),
        )
        for layer, (name, call, cost) in enumerate(zip(cut.names(), calls, costs, strict=True))
    ]


def _exported_config(skeleton: Skeleton, given: dict[str, object]) -> str:
    values = json.loads(skeleton.config.to_json_string())
    values |= {key: given[key] for key in IMPLEMENTATION_KEYS if key in given}
    values |= {"architectures": [type(skeleton.meta).__name__], "dtype": "float32"}
    values.pop("auto_map", None)
    return json.dumps(values, indent=2)


def describe(topology: _core.Topology, config_json: str) -> CausalLm:
    given = json.loads(config_json)
    family, key = given["model_type"], checks.key_for(topology, "model_type")
    checks.refuse_family(topology, given)
    checks.refuse_unknown_keys(topology, family)
    try:
        skeleton = _skeleton_of(config_json)
    except Exception as error:
        topology.refuse(key, f"transformers cannot build this {family} model: {_one_line(error)}")
    checks.refuse_settings(topology, skeleton.config)
    try:
        cut, traces = _cut_of(skeleton)
    except Exception as error:
        reason = (
            error if isinstance(error, Uncuttable) else f"a forward fails with {_one_line(error)}"
        )
        topology.refuse(key, f"this {family} model cannot be cut into layers, as {reason}")

    tables = tomllib.loads(topology.to_toml())
    seq_len, limit = tables["data"]["seq_len"], checks.rescales_above(skeleton)
    if limit and seq_len > limit and tables["pipeline"].get("microbatch_size") != 1:
        topology.refuse(
            "data.seq_len",
            f"beyond {limit} tokens this model's rotary angles follow a microbatch's longest "
            f"sample; use {limit} or less, or set pipeline.microbatch_size = 1",
        )
    return CausalLm(
        config_json=_exported_config(skeleton, given),
        vocab_size=cut.trace.vocab_size,
        max_positions=checks.max_positions(skeleton),
        parts=_parts(cut, traces, seq_len),
        initialize=lambda seed: partial(skeleton.initial_value, seed=seed),
        open=partial(FolderWeights, skeleton),
        publish=publisher(skeleton),
    )


def _one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
