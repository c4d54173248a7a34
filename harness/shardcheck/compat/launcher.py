"""Asks accelerate's launcher and Trainer what they make of a config. Nothing is launched."""

import argparse
import contextlib
import copy
import dataclasses
import functools
import logging
import os
import warnings
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any
from unittest import mock

from accelerate import DistributedType, FullyShardedDataParallelPlugin, ParallelismConfig
from accelerate.commands import launch as command
from accelerate.commands.config.config_args import ClusterConfig
from accelerate.commands.to_fsdp2 import ARGUMENT_VALUE_MAPPING
from accelerate.utils import launch
from transformers import TrainingArguments

from shardcheck.compat.accelerate_on_cpu import plugin_on_cpu

RESHARDS_BY_STRATEGY: Mapping[str, bool] = ARGUMENT_VALUE_MAPPING["fsdp_sharding_strategy"]
_PREFIXES = ("ACCELERATE_", "FSDP_", "PARALLELISM_CONFIG_")


def top_level_keys() -> list[str]:
    """The keys that an accelerate config may have; the last two are translated on loading."""
    return [*(field.name for field in dataclasses.fields(ClusterConfig)), "fp16", "dynamo_backend"]


def launcher_options(prefix: str) -> list[str]:
    return [name for name in vars(_default_arguments()) if name.startswith(prefix)]


def launcher_environment(config: Mapping[str, Any]) -> dict[str, str]:
    """The settings that `accelerate launch` passes to each rank; no address or port is one."""
    loaded = ClusterConfig(**ClusterConfig.process_config(copy.deepcopy(dict(config))))
    with (
        _isolated({}),
        mock.patch.multiple(command, load_config_from_file=lambda _path: loaded),
        mock.patch.multiple(
            launch,
            # The launcher would connect to the config's port to see whether it is free.
            is_port_in_use=lambda _port: False,
            get_free_port=lambda: 0,
            is_fp8_available=lambda: True,
        ),
    ):
        arguments, *_ = command._validate_launch_command(copy.deepcopy(_default_arguments()))
        environment = launch.prepare_multi_gpu_env(arguments)
    return {name: value for name, value in environment.items() if name.startswith(_PREFIXES)}


def trainer_plugin_arguments(fsdp_config: Mapping[str, Any], fsdp: object) -> dict[str, Any] | None:
    """What `TrainingArguments(fsdp=..., fsdp_config=...)` gives the plugin; None under XLA."""
    # Its constructor would also set up devices and process groups.
    arguments: Any = object.__new__(TrainingArguments)
    arguments.fsdp, arguments.fsdp_config = fsdp, copy.deepcopy(dict(fsdp_config))
    with _isolated({}):
        result: dict[str, Any] | None = arguments._process_fsdp_args()
    return result


def fsdp_plugin(environment: Mapping[str, str], arguments: Mapping[str, Any]) -> Any:
    with _isolated(environment), plugin_on_cpu():
        return FullyShardedDataParallelPlugin(**arguments)


def mesh_sizes(environment: Mapping[str, str], version: int, ranks: int | None) -> dict[str, int]:
    """The size of each dimension of `parallelism_config`, checked as `Accelerator` checks it."""
    with _isolated(environment):
        parallelism = ParallelismConfig()
        accelerator = SimpleNamespace(
            distributed_type=DistributedType.FSDP,
            is_fsdp2=version == 2,
            is_main_process=False,
            multi_device=False,
            num_processes=ranks or parallelism.total_size,
        )
        parallelism._validate_accelerator(accelerator)
    return dict(parallelism._sizes)


@functools.cache
def _default_arguments() -> argparse.Namespace:
    parser: argparse.ArgumentParser = command.launch_command_parser()
    return parser.parse_args(["--config_file", "unread.yaml", "unread.py"])


@contextlib.contextmanager
def _isolated(environment: Mapping[str, str]) -> Iterator[None]:
    """Hides the caller's own accelerate variables, undoes the libraries' and silences them."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    saved = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith(_PREFIXES)}
    try:
        os.environ.update(environment)
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for name in [name for name in os.environ if name.startswith(_PREFIXES)]:
            del os.environ[name]
        os.environ.update(saved)
        logging.disable(level)
