"""Asks the installed Trainer what it makes of an `fsdp_config`. Nothing is trained.

One file means different things to different versions of transformers:

- In 4.x, the `fsdp` string gives the strategy, offload and wrapping. The file has no `version`, so
  it is FSDP1. The settings reach accelerate through environment variables.
- Early 5.x still takes those from the string, reads `version`, and passes arguments to accelerate.
- Later 5.x reads everything from the file, and defaults to FSDP2 with transformer wrapping.
"""

import copy
import functools
import os
from collections.abc import Mapping
from typing import Any

import torch
from transformers import TrainingArguments

from shardcheck.hf.config import launcher

_SET_ON_THE_PLUGIN = ("activation_checkpointing", "limit_all_gathers")
"""The keys that a Trainer which needs the `fsdp` string applies itself, past its arguments."""


class _WithoutDevices(TrainingArguments):
    """Sets up neither devices nor process groups."""

    _setup_devices: Any = torch.device("cpu")
    # Bound now, since `run --config` later patches the base class with a call to this module.
    __post_init__ = TrainingArguments.__post_init__


class _WatchedConfig(dict[str, Any]):
    """Remembers which keys were asked for."""

    def __init__(self, **values: Any) -> None:
        super().__init__(values)
        self.asked: set[str] = set()

    def get(self, key: str, default: Any = None, /) -> Any:
        self.asked.add(key)
        return super().get(key, default)


def as_loaded(data: Mapping[str, Any]) -> dict[str, Any]:
    """A copy without the prefix `fsdp_`, which transformers 4.46 drops only if it opens a file."""
    prefixed_last = sorted(data, key=lambda key: key.startswith("fsdp_"))
    return {key.removeprefix("fsdp_"): copy.deepcopy(data[key]) for key in prefixed_last}


def fsdp_plugin(data: Mapping[str, Any], fsdp: object) -> Any:
    """The plugin that Trainer uses under `TrainingArguments(fsdp=fsdp, fsdp_config=data)`."""
    config = as_loaded(data)
    if config.get("xla"):
        raise ValueError("it selects XLA's own FSDP, which shardcheck cannot check")
    plugin = _plugin(config, fsdp)
    if needs_fsdp_string():
        for name in config.keys() & _SET_ON_THE_PLUGIN:
            vars(plugin)[name] = bool(config[name])
    return plugin


@functools.cache
def needs_fsdp_string() -> bool:
    """Whether the strategy, offload and wrapping come from `fsdp`, and not from the file."""
    return _plugin({}, True).auto_wrap_policy is None


def usual_fsdp() -> bool | str:
    """The value of `fsdp` that goes with a file: FSDP is on, and wraps as the file says."""
    return "full_shard auto_wrap" if needs_fsdp_string() else True


@functools.cache
def known_keys() -> list[str]:
    keys = set(_SET_ON_THE_PLUGIN)
    for version in (1, 2):
        config = _WatchedConfig(version=version)
        _process(config, usual_fsdp())
        keys |= config.asked
    return sorted(keys)


def _plugin(config: dict[str, Any], fsdp: object) -> Any:
    return launcher.fsdp_plugin(*_process(config, fsdp))


def _process(config: dict[str, Any], fsdp: Any) -> tuple[dict[str, str], dict[str, Any]]:
    """The environment variables and the arguments from which accelerate makes its plugin."""
    with launcher.isolated({}):
        arguments = _WithoutDevices("unused", fsdp=fsdp, fsdp_config=config, report_to="none")
        environment = launcher.accelerate_variables(os.environ)
    return environment, getattr(arguments, "fsdp_plugin_args", {})
