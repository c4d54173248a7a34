"""Applies the rules to a config and to each config inside it."""

import contextlib
import copy
import inspect
from collections.abc import Iterator
from typing import TypeVar

from transformers import PretrainedConfig

from shardcheck.errors import BadInput, reason_of
from shardcheck.hf.kernels import plain_kernels
from shardcheck.hf.shrink import exceptions, inputs
from shardcheck.shrink import layers, sizes
from shardcheck.shrink.overrides import Overrides
from shardcheck.shrink.rules import ConfigDict

Config = TypeVar("Config", bound=PretrainedConfig)

NAMED_AFTER_LAYERS = ("stage_names", "out_features", "out_indices")
"""Settings of vision backbones, which work them out again for the layers that are left."""


def shrink_config(
    config: Config, *, keep_inputs: bool = False, overrides: Overrides | None = None
) -> Config:
    """A tiny counterpart of `config`, which is left as it is.

    With `keep_inputs` the tiny model takes what the real one takes: it has the same vocabulary,
    special tokens, positions, image size and labels.
    """
    family = [member.to_dict() for member in configs_in(config)]
    widths = {sizes.model_width(settings) for settings in family} - {0}
    tokens = None if keep_inputs else inputs.token_map(family)
    try:
        return _shrink(config, widths, tokens, overrides or Overrides({}))
    except Exception as error:  # each config class validates in its own way
        raise cannot_shrink(config, error) from error


def cannot_shrink(config: PretrainedConfig, reason: object) -> BadInput:
    if isinstance(reason, Exception):
        reason = f"{type(reason).__name__}: {reason_of(reason)[:300]}"
    return BadInput(
        f"This {config.model_type} model cannot be shrunk, so nothing was checked. {reason}",
        "build a small one yourself in a Scenario, and verify that as FILE.py:NAME.",
    )


def configs_in(config: PretrainedConfig) -> Iterator[PretrainedConfig]:
    """`config` itself, then its sub-configs, such as `text_config` and `vision_config`."""
    yield config
    for part in _sub_configs(config).values():
        yield from configs_in(part)


def _sub_configs(config: PretrainedConfig) -> dict[str, PretrainedConfig]:
    return {name: part for name, part in vars(config).items() if isinstance(part, PretrainedConfig)}


def _shrink(
    config: Config,
    widths: set[int],
    tokens: dict[int, int] | None,
    overrides: Overrides,
    path: str = "config",
) -> Config:
    parts = {
        name: _shrink(part, widths, tokens, overrides, f"{path}.{name}")
        for name, part in _sub_configs(config).items()
    }
    left_out = {"model_type", *parts, *NAMED_AFTER_LAYERS}
    full = {name: value for name, value in config.to_dict().items() if name not in left_out}
    tiny = sizes.narrow(layers.keep_each_kind(full), widths)
    if tokens is not None:
        tiny = inputs.cut(tiny, tokens) | exceptions.OF_INPUTS.get(config.model_type, {})
    if exception := exceptions.OF_SIZES.get(config.model_type):
        tiny |= exception(tiny)
    tiny |= overrides.within(path, tiny)
    changed = {name for name in tiny if tiny[name] != full.get(name)}
    tiny |= plain_kernels(config)
    # On transformers 4, many classes take only dicts. Given a config, they raise or drop it.
    with contextlib.suppress(AttributeError, TypeError):
        built = _construct(type(config), tiny | parts, changed)
        if all(hasattr(built, name) for name in parts):
            return built
    as_dicts = {name: part.to_dict() for name, part in parts.items()}
    return _construct(type(config), tiny | as_dicts, changed)


def _construct(config_class: type[Config], settings: ConfigDict, changed: set[str]) -> Config:
    """Builds the config, leaving out the changed sizes that the class derives for itself.

    A changed integer that is no argument of the class may be derived, or may be an extra keyword
    that the model reads. Building the config once without such integers shows which.
    """
    arguments = inspect.signature(config_class).parameters.keys()
    argument_of = {}
    for name, saved_as in config_class.attribute_map.items():
        if name in arguments:
            argument_of[saved_as] = name
    given: ConfigDict = {}
    extras: ConfigDict = {}
    for name, value in settings.items():
        if name in arguments:
            given[name] = value
        elif name in changed and name not in argument_of and type(value) is int:
            extras[name] = value
        else:
            given[argument_of.get(name, name)] = value
    derived = vars(config_class(**copy.deepcopy(given)))
    return config_class(**given, **{name: extras[name] for name in extras if name not in derived})
