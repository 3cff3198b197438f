"""What a model must be, to train on transformers' own layers."""

from typing import Any

import torch
import transformers
from torch import Tensor

from actorpp import _core
from actorpp._transformers.layers import Cut
from actorpp._transformers.skeleton import IMPLEMENTATION_KEYS, Skeleton
from actorpp._transformers.trace import Uncuttable, example_tokens, logits_of

#: A larger model's forward would take every rank minutes on the CPU.
MOST_CHECKED_PARAMETERS = 10_000_000_000


def _logits_of_layers(cut: Cut, input_ids: Tensor) -> Tensor:
    values = {"input_ids": input_ids}
    for layer in range(len(cut.names())):
        _, forward, set_training = cut.make(layer)
        set_training(False)
        values = forward({name: each.clone() for name, each in values.items()})
    return values["logits"]


def _agree(ours: Tensor, theirs: Tensor, tolerance: float) -> bool:
    error = (ours - theirs).abs().max() if ours.shape == theirs.shape else torch.inf
    return bool(error <= tolerance * theirs.abs().max())


@torch.no_grad()  # type: ignore[untyped-decorator]  # mypy is told to skip torch
def compare_with_unsplit(cut: Cut) -> None:
    """On placeholders, and on a shape that was not traced. Raises Uncuttable."""
    skeleton = cut.skeleton
    if skeleton.parameter_count > MOST_CHECKED_PARAMETERS:
        return
    input_ids = example_tokens(skeleton, (2, 9))
    versions = [each._version for each in skeleton.model.parameters()]
    try:
        whole = logits_of(skeleton.model.eval(), input_ids)
        start = logits_of(skeleton.model, input_ids[1:, :6])
    finally:
        skeleton.model.train()
    if versions != [each._version for each in skeleton.model.parameters()]:
        raise Uncuttable("its forward changes its own weights")
    if not _agree(start, whole[1:, :6], 1e-4):
        cure = "; set is_decoder = true" if not getattr(skeleton.config, "is_decoder", True) else ""
        raise Uncuttable(f"a token's logits depend on later tokens or on other samples{cure}")
    if not _agree(_logits_of_layers(cut, input_ids), whole, 1e-5):
        raise Uncuttable("its layers, run one by one, give other logits than the whole")


def refuse_family(topology: _core.Topology, values: dict[str, Any]) -> None:
    family = values["model_type"]
    known = transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    if isinstance(family, str) and family in known:
        return
    nearest = _core.nearest_name(str(family), list(known))
    cure = "remote code never runs" if "auto_map" in values else "check it, or upgrade transformers"
    topology.refuse(
        key_for(topology, "model_type"),
        f'"{family}" is no causal language model of transformers {transformers.__version__}; '
        + (f'did you mean "{nearest}"?' if nearest and "auto_map" not in values else cure),
    )


def key_for(topology: _core.Topology, name: str) -> str:
    """The topology's key to blame for one of the config's."""
    typed = f"model.config.{name}"
    return typed if typed in topology.origins else "model.source"


def refuse_unknown_keys(topology: _core.Topology, family: str) -> None:
    """transformers would keep a mistyped key, and never read it."""
    kind = transformers.CONFIG_MAPPING[family]
    known = {name for name in (*dir(kind), *kind.__dataclass_fields__) if not name.startswith("_")}
    known |= {*kind.attribute_map, *kind.sub_configs, *IMPLEMENTATION_KEYS}
    known |= {"rope_theta", "rope_scaling", "partial_rotary_factor", "tie_word_embeddings"}
    for key in topology.origins:
        name = key.removeprefix("model.config.").partition(".")[0]
        if key.startswith("model.config.") and name not in known:
            nearest = _core.nearest_name(name, sorted(known))
            cure = f"did you mean {nearest}?" if nearest else f"{kind.__name__} lists its keys"
            topology.refuse(key, f"this {family} model has no such key; {cure}")


def refuse_settings(topology: _core.Topology, config: Any) -> None:
    """Those that a forward on a few tokens would not show."""
    for name, value in config.get_text_config().to_dict().items():
        if "layerdrop" in name and value and not name.startswith("encoder"):
            reason = "skips blocks at random"
        elif name == "output_router_logits" and value:
            reason = "asks for a balancing loss, which is only for the built-in families"
        else:
            continue
        topology.refuse(
            key_for(topology, name),
            f"{name} = {value} {reason}; set it to {'false' if value is True else 0} in "
            "[model.config]",
        )


def rescales_above(skeleton: Skeleton) -> int | None:
    """The length beyond which the rotary angles depend on a microbatch's longest sample."""
    config = skeleton.config.get_text_config()
    given = getattr(config, "rope_parameters", None) or {}
    for rope in given, *(each for each in given.values() if isinstance(each, dict)):
        if rope.get("rope_type") in ("longrope", "dynamic"):
            original = rope.get("original_max_position_embeddings")
            return int(original or config.max_position_embeddings)
    return None


def max_positions(skeleton: Skeleton) -> int | None:
    """The config's, if it is the size of a table. Rotary angles go on beyond it."""
    config = skeleton.config.get_text_config()
    names = ("max_position_embeddings", "max_target_positions", "max_seq_len")
    limit = next((getattr(config, name) for name in names if hasattr(config, name)), None)
    if not isinstance(limit, int) or limit <= 0 or getattr(config, "rope_parameters", None):
        return None
    model = skeleton.model
    tokens = model.get_input_embeddings().weight
    offsets = [
        (each.padding_idx or -1) + 1
        for path, each in model.named_modules()
        if isinstance(each, torch.nn.Embedding) and each.weight is not tokens and "pos" in path
    ]
    has_table = offsets or any(limit in each.shape for each in model.buffers())
    return limit - max(offsets, default=0) if has_table else None
