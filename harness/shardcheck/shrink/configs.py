"""Applies the rules to configs of any class: dataclasses, namespaces, mappings and the like.

Unlike a config of transformers, such an object may also describe the data and the training. So the
rules apply only where a depth and a width stand side by side, and they spare the names that
measure an input or a schedule.
"""

import dataclasses
import re
from collections.abc import Mapping, MutableMapping
from contextlib import suppress
from typing import Any

from shardcheck.shrink import layers, sizes
from shardcheck.shrink.rules import ConfigDict, first

_CONFIG_CLASS = r"(?i).*(conf(ig\w*)?|cfg\w*|args|arguments|params|parameters|options|namespace)"
_MOST_SETTINGS = 500
"""A larger mapping is data. A vocabulary, for one, has the keys "depth" and "dim"."""

_OF_DATA = (
    r"(.*_)?(in|out|inputs?|outputs?|data|features?|obs|action|label|target|latent|z|img"
    r"|cond\w*|context|caption)_(.*_)?(dims?|size|channels|width)|(n_)?channels"
)
_OF_TRAINING = r".*(batch|epoch|steps|iters|workers|_rank).*"
_PERIOD = r".*_(period|interval|frequency|freq)"
_OTHER_PART = r".*(data|loader|train|eval|optim|sched|log|tokeni[sz]er).*"
_OF_LAYERS = r".*(layer|att(n|ention)|moe|expert|window).*"


def settings_of(config: object) -> ConfigDict:
    """The public settings of `config`; none if it is no config."""
    if isinstance(config, Mapping):
        if len(config) > _MOST_SETTINGS:
            return {}
        names, read = list(config), config.__getitem__
    elif _is_config_object(config):
        names, read = dir(config), config.__getattribute__
        # A property follows the settings that it is computed from.
        names = [name for name in names if not _is_property(config, name)]
    else:
        return {}
    settings = {}
    for name in names:
        if isinstance(name, str) and not name.startswith("_"):
            with suppress(Exception):  # OmegaConf raises for a value that is still missing.
                settings[name] = read(name)
    return settings


def _is_config_object(value: object) -> bool:
    if callable(value):
        return False
    is_named_so = any(re.fullmatch(_CONFIG_CLASS, cls.__name__) for cls in type(value).__mro__)
    return is_named_so or dataclasses.is_dataclass(value)


def _is_property(config: object, name: str) -> bool:
    return isinstance(getattr(type(config), name, None), property)


def is_large_architecture(settings: ConfigDict) -> bool:
    """Whether the settings give a model's depth, and a width that is not tiny already."""
    full = _sizes_in(settings)
    has_depth = any(re.fullmatch(layers.ANY_COUNT, name) and first(full, name) for name in full)
    return has_depth and sizes.model_width(full) > sizes.WIDTH


def may_be_of_model(name: str) -> bool:
    """Whether a config that an architecture holds under this name may describe a part of it."""
    return not re.fullmatch(_OTHER_PART, name)


def tiny_sizes(settings: ConfigDict, width: int) -> ConfigDict:
    """The settings that the rules change, in a config of a model that is `width` wide."""
    full = _sizes_in(settings)
    tiny = sizes.narrow(layers.keep_each_kind(full), {width})
    if first(full, "head_size"):
        tiny["head_size"] = min(full["head_size"], sizes.HEAD_SIZE)
    if first(full, "top_k") and any("expert" in name for name in full):
        tiny["top_k"] = min(full["top_k"], sizes.EXPERTS // 2)
    return {name: tiny[name] for name in full if tiny[name] != full[name]}


def _sizes_in(settings: ConfigDict) -> ConfigDict:
    """The plain values, and lists of them, that may be sizes of the model."""
    found = {}
    for name, value in settings.items():
        is_schedule = re.fullmatch(_PERIOD, name) and not re.fullmatch(_OF_LAYERS, name)
        is_of_image = name == "width" and first(settings, "height")
        is_spared = is_schedule or is_of_image or re.fullmatch(f"{_OF_DATA}|{_OF_TRAINING}", name)
        items = value if type(value) in (list, tuple) else [value]
        if all(type(item) in (int, bool, str) for item in items) and not is_spared:
            found[name] = value
    return found


def updated(config: Any, changes: ConfigDict) -> Any:
    """Changes `config` in place, so that the script sees the sizes that its model has.

    Returns it, or a changed copy if it is a tuple or a read-only mapping.
    """
    if isinstance(config, tuple):
        return config._replace(**changes)  # type: ignore[attr-defined]
    if isinstance(config, MutableMapping):
        with suppress(Exception):
            config.update(changes)
            return config
    if isinstance(config, Mapping):
        return type(config)({**config, **changes})  # type: ignore[call-arg]
    before = _derived(config)
    for name, value in changes.items():
        object.__setattr__(config, name, value)  # A frozen dataclass refuses `setattr`.
    # `__post_init__` may also scale a batch or a rate each time that it runs. Those come out the
    # same in both copies, and so only what follows from the new sizes is taken.
    given = changes.keys() & _constructor_fields(config)
    for name, value in _derived(config).items():
        if type(value) in (int, float) and name not in given and value != before.get(name, value):
            object.__setattr__(config, name, value)
    return config


def _derived(config: Any) -> ConfigDict:
    """The settings of a copy of a dataclass, on which `__post_init__` has run again."""
    try:
        return settings_of(dataclasses.replace(config))
    except Exception:  # It is no dataclass, needs an `InitVar`, or rejects the sizes.
        return {}


def _constructor_fields(config: Any) -> set[str]:
    fields = dataclasses.fields(config) if dataclasses.is_dataclass(config) else ()
    return {field.name for field in fields if field.init}
