"""Keeps two layers, or one of each kind where there are more kinds."""

import re
from collections.abc import Sequence
from typing import Any

from shardcheck.shrink.rules import ConfigDict, Rules, apply, at_most, first

DEPTH = 2
MOST_KINDS = 4
"""A per-layer setting with more values than this is a gradual schedule, not a set of kinds."""
LAYER_DROP = 0.25
"""The least LayerDrop rate. At the usual one, a short run of two layers might never skip any."""

# Names of settings: the number of layers, lists of layer indices, and numbers of special layers
# at the start and at the end of the stack.
COUNTS = ("num_hidden_layers", "n_layer", "n_layers", "nlayers", "num_layers", "depth")
ANY_COUNT = r"(.*_)?(n|num)_(.*_)?layers?(_per_stack)?|n?layers|(n|num)_blocks|.*coder_layers|depth"
INDEX_LISTS = (
    r".*_(layer_ids|idxs|indexes|indices)|(moe|mlp_only|cross_attention|index|vace)_layers"
)
LEADING_COUNTS = (
    "first_k_dense_replace",
    "n_dense_layers",
    "num_dense_layers",
    "num_dense_blocks",
    "max_window_layers",
)
TRAILING_COUNTS = ("num_kv_shared_layers",)
# How many of the last layers train, and how many of the first do not. One of each kind must stay.
_TRAINED = r"(?=.*(layers|blocks)).*(unfr(oz|eez)|trainable|(fine_?)?tun(e|ing)|lora|last).*"
_FROZEN = r"(?=.*(layers|blocks)).*fr(oz|eez).*"

RULES: Rules = {
    r".*_(period|interval|frequency|freq|sparse_step|layer_step|every_n_layers|window_pattern)": (
        at_most(DEPTH)
    ),
    r".*_layer_offset": at_most(DEPTH - 1),
    ANY_COUNT: at_most(DEPTH),
    r"depths|block_sizes|num_block_repeats": at_most(DEPTH),
    r"n_attn_blocks|num_self_attends_per_block": at_most(DEPTH),
}


def keep_each_kind(full: ConfigDict) -> ConfigDict:
    """Drops layers, and rewrites the per-layer settings to match those that are left."""
    tiny = apply(RULES, full) | {name: max(full[name], LAYER_DROP) for name in layer_drops(full)}
    count = first(full, *COUNTS) or len(full.get("layers_block_type") or ())
    if not count:
        return tiny
    lists = {name: value for name, value in full.items() if _is_per_layer(name, value, count)}
    members = _member_layers(full, count)
    overrides = {int(i): item for i, item in (full.get("per_layer_config") or {}).items()}
    # A trait has one value for each layer. Layers that agree in all traits are of one kind.
    traits = list(lists.values())
    for chosen in members.values():
        traits.append([index in chosen for index in range(count)])
    traits.append([overrides.get(index) for index in range(count)])
    kept = _one_of_each_kind(traits, count)

    tiny |= {name: len(kept) for name in COUNTS if full.get(name) == count}
    tiny |= {name: [values[index] for index in kept] for name, values in lists.items()}
    for name, chosen in members.items():
        positions = [position for position, index in enumerate(kept) if index in chosen]
        tiny[name] = len(positions) if isinstance(chosen, range) else positions
    if overrides:
        tiny["per_layer_config"] = {n: overrides[i] for n, i in enumerate(kept) if i in overrides}
    return tiny


def layer_drops(settings: ConfigDict) -> list[str]:
    """The settings that make training skip layers at random."""
    return [name for name, value in settings.items() if name.endswith("layerdrop") and value]


def _is_per_layer(name: str, value: Any, count: int) -> bool:
    has_one_each = count > DEPTH and isinstance(value, list | tuple) and len(value) == count
    if has_one_each and re.fullmatch(INDEX_LISTS, name):
        return all(item in (0, 1) for item in value)  # A switch for each layer, despite its name.
    return has_one_each and not re.fullmatch(r".*token.*|architectures", name)


def _member_layers(full: ConfigDict, count: int) -> dict[str, Sequence[int]]:
    """The layers that each setting singles out, by listing them or by counting from one end."""
    members: dict[str, Sequence[int]] = {}
    for name, value in full.items():
        if isinstance(value, list | tuple) and re.fullmatch(INDEX_LISTS, name):
            if not _is_per_layer(name, value, count):
                members[name] = value
        elif type(value) is not int or value < 0:
            continue
        elif name in TRAILING_COUNTS or re.fullmatch(_TRAINED, name):
            members[name] = range(count - value, count)
        elif name in LEADING_COUNTS or re.fullmatch(_FROZEN, name):
            members[name] = range(value)
    return members


def _one_of_each_kind(traits: Sequence[Sequence[Any]], count: int) -> list[int]:
    """The index of the first layer of each kind."""
    categorical = [trait for trait in traits if len(set(map(repr, trait))) <= MOST_KINDS]
    first_of_kind: dict[str, int] = {}
    for index in range(count):
        first_of_kind.setdefault(repr([trait[index] for trait in categorical]), index)
    return list(first_of_kind.values() if len(first_of_kind) >= DEPTH else range(min(count, DEPTH)))
